"""Remembers who touched which bytes of one memory, and which bytes have been written."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.program import Instruction

BUCKETS = 1024  # a large array's accesses are filed by address, so that few need comparing
SMALLEST_BUCKET = 2**20


class Region(NamedTuple):
    """A strided set of bytes: `rows` runs of `width`, `stride` apart."""

    start: int
    end: int
    rows: int
    width: int
    stride: int

    @classmethod
    def of(cls, start: int, rows: int, width: int, stride: int) -> "Region":
        end = start + (rows - 1) * stride + width
        if rows == 1 or stride <= width:
            return cls(start, end, 1, end - start, end - start)
        return cls(start, end, rows, width, stride)

    def intersects(self, other: "Region") -> bool:
        """Whether two regions share a byte, given that their spans overlap."""
        if self.rows == other.rows == 1:
            return True
        if self.stride == other.stride:
            column = (other.start - self.start) % self.stride
            return column < self.width or column + other.width > self.stride
        few, many = sorted((self, other), key=lambda region: region.rows)
        for start in range(few.start, few.end, few.stride):
            row = max(0, (start - many.start - many.width) // many.stride + 1)
            if row < many.rows and many.start + row * many.stride < start + few.width:
                return True
        return False

    def covers(self, other: "Region") -> bool:
        return self == other or (
            self.rows == 1 and self.start <= other.start and other.end <= self.end
        )


class Access(NamedTuple):
    """A read or a write, at a `time` on its pipe's own clock."""

    region: Region
    writes: bool
    group: int
    pipe: int  # numbered across the group's three cores
    time: int
    statement: Let | Instruction
    is_atomic: bool


class Gap(NamedTuple):
    """The bytes of a memory that nothing has written. They need not be adjacent."""

    first: int
    total: int


class Ledger:
    """The shadow of one memory: the accesses that could still race, and the bytes written."""

    def __init__(self, size: int, is_written: bool = False) -> None:
        self._bucket_bytes = max(size // BUCKETS, SMALLEST_BUCKET)
        self._buckets: dict[int, list[Access]] = defaultdict(list)
        self._written = None if is_written else np.zeros(size, bool)

    def add(self, access: Access, clock: list[int]) -> Iterator[Access]:
        """Yields each earlier access that conflicts with this one and may not have finished."""
        region, writes, group, pipe, _, _, is_atomic = access
        start = region.start
        end = region.end
        for number in range(start // self._bucket_bytes, (end - 1) // self._bucket_bytes + 1):
            kept = []
            for other in self._buckets[number]:
                theirs = other.region
                if theirs.start < end and start < theirs.end:
                    is_ordered = other.group == group and other.time <= clock[other.pipe]
                    conflicts = (writes or other.writes) and not (is_atomic and other.is_atomic)
                    if conflicts and not is_ordered and region.intersects(theirs):
                        yield other
                    # What must follow this access will then follow that one too.
                    if is_atomic:
                        supersedes = other.is_atomic
                    else:
                        supersedes = writes or (not other.writes and other.pipe == pipe)
                    if is_ordered and supersedes and region.covers(theirs):
                        continue
                kept.append(other)
            self._buckets[number] = [*kept, access]

    def forget(self) -> None:
        """Drops every access, once all have finished before any that is to come."""
        self._buckets.clear()

    def mark_written(self, region: Region) -> None:
        if self._written is not None:
            self._view(region)[...] = True

    def is_written(self, region: Region) -> bool:
        return self._written is None or bool(self._view(region).all())

    def unwritten(self) -> Gap | None:
        """Returns what nothing has written, if there is any."""
        if self._written is None or self._written.all():
            return None
        return Gap(
            int(self._written.argmin()), self._written.size - int(np.count_nonzero(self._written))
        )

    def _view(self, region: Region) -> np.ndarray:
        shape = (region.rows, region.width)
        strides = (region.stride, 1)
        return np.ndarray(shape, bool, self._written, region.start, strides)
