"""Arrays in global memory (GM), and rectangular windows on them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from ascend_xla_backend.ir.dtypes import size_of
from ascend_xla_backend.ir.scalars import Index


@dataclass(frozen=True, eq=False)
class Tensor:
    """An output may start as one of the inputs. A workspace belongs to one core group.

    A temporary is a part of the workspace that is written whole before each time it is read. One
    that only the cube touches may be resident in its L1 instead.
    """

    name: str
    role: Literal["input", "output", "constant", "workspace", "temporary", "resident"]
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray | None = None  # a constant's values, or an operand's if tracing settled them
    is_pinned: bool = False  # scratch that should stay in the Unified Buffer, if it can

    @property
    def read_only(self) -> bool:
        return self.role in ("input", "constant")

    @property
    def size(self) -> int:
        """In bytes."""
        return int(np.prod(self.shape, dtype=np.int64)) * size_of(self.dtype)

    def whole(self) -> "Window":
        rows, columns = self.shape
        return Window(self, self.dtype, 0, rows, columns, columns)


@dataclass(frozen=True)
class Window:
    """`rows` runs of `columns` elements. `offset` and `stride` count elements.

    A window that may hang over its array's edge has room: the rows or columns left before that
    edge. Only those are transferred, and none if the room is not positive.
    """

    tensor: Tensor
    dtype: str
    offset: Index
    rows: int
    columns: int
    stride: int
    row_room: Index | None = None
    column_room: Index | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def is_whole(self) -> bool:
        return self.row_room is None and self.column_room is None

    def part(self, row: Index, column: Index, rows: int, columns: int) -> "Window":
        return replace(
            self,
            offset=self.offset + row * self.stride + column,
            rows=rows,
            columns=columns,
            row_room=None if self.row_room is None else self.row_room - row,
            column_room=None if self.column_room is None else self.column_room - column,
        )

    def continues_into(self, other: "Window", axis: int) -> bool:
        """Whether `other` is what comes next, below this window (axis 0) or to its right."""
        corner = (self.rows, 0) if axis == 0 else (0, self.columns)
        following = self.part(*corner, *other.shape)
        return (
            self.shape[1 - axis] == other.shape[1 - axis]
            and replace(following, stride=other.stride) == other
            and (self.stride == other.stride or (self.rows, axis) == (1, 1))
        )

    def lengthened(self, axis: int, length: int) -> "Window":
        if axis == 0:
            return replace(self, rows=length)
        return replace(self, columns=length, stride=length if self.rows == 1 else self.stride)

    def as_row(self) -> "Window | None":
        """This column as a row, if its elements are adjacent."""
        if self.columns != 1 or self.stride != 1 or self.rows == 1:
            return None
        return Window(
            self.tensor, self.dtype, self.offset, 1, self.rows, self.rows,
            row_room=self.column_room, column_room=self.row_room,
        )  # fmt: skip

    def may_overlap(self, other: "Window") -> bool:
        if self.tensor is not other.tensor:
            return False
        (terms, start, end), (other_terms, other_start, other_end) = self._bytes, other._bytes
        if terms != other_terms:
            return True
        if end <= other_start or other_end <= start:
            return False
        if (self.stride, self.dtype) != (other.stride, other.dtype) or self.stride == 0:
            return True
        column = (other_start - start) // size_of(self.dtype) % self.stride
        return column < self.columns or column + other.columns > self.stride

    @cached_property
    def _bytes(self) -> tuple[object, int, int]:
        """The variable part of the address, and the range of bytes beyond that."""
        address = self.offset * size_of(self.dtype)
        terms, start = (
            ((), address) if isinstance(address, int) else (address.terms, address.constant)
        )
        span = ((self.rows - 1) * self.stride + self.columns) * size_of(self.dtype)
        return terms, start, start + span


def temporary(shape: tuple[int, int], dtype: str) -> Window:
    return Tensor("temporary", "temporary", dtype, shape).whole()


def constant_window(values: np.ndarray, dtype: str) -> Window:
    return Tensor("constant", "constant", dtype, values.shape, values).whole()
