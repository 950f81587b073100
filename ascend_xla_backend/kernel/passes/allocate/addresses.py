"""Chooses where in the Unified Buffer a tile costs least: clear of recent work, in good banks."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ascend_xla_backend.program.dtypes import round_up

# Two sources are read in one cycle only if they lie half of this apart, modulo this.
BANK_CYCLE = 512
LARGE = 2048  # bytes. Smaller tiles keep to the top of the buffer, so as not to fragment it
HORIZON = 4000  # cycles after which the bytes of a dead tile are surely idle


class ByteRange(NamedTuple):
    start: int
    end: int


class _Read(NamedTuple):
    time: int
    where: ByteRange
    by_store: bool


def slot_size(size: int) -> int:
    """The bytes to set aside for a tile. A large one may start in either half of the banks."""
    return size if size < LARGE else round_up(size, BANK_CYCLE) + BANK_CYCLE


class RecentReads:
    """Remembers which bytes the pipes may still be reading.

    A load into those would wait, so this is what gives each transfer a buffer of its own.
    """

    def __init__(self) -> None:
        self.clock = 0
        self._reads: deque[_Read] = deque()

    def note(self, where: ByteRange, by_store: bool) -> None:
        self._reads.append(_Read(self.clock, where, by_store))

    def choose(self, gaps: Iterable[ByteRange], size: int, is_loaded: bool) -> int | None:
        """The address in `gaps` whose bytes were read longest ago, if any gap is large enough."""
        while self._reads and self._reads[0].time < self.clock - HORIZON:
            self._reads.popleft()
        # Arithmetic follows arithmetic anyway, so only stores delay it.
        busy = {read.where: read.time for read in self._reads if is_loaded or read.by_store}

        def cost(start: int) -> tuple[int, int]:
            times = (t for (low, high), t in busy.items() if low < start + size and start < high)
            return max(times, default=-1), start if size >= LARGE else -start

        return min(_candidates(gaps, busy, size), key=cost, default=None)


def _candidates(gaps: Iterable[ByteRange], busy: Collection[ByteRange], size: int) -> Iterator[int]:
    """Yields the addresses that lie against the edge of a gap, or of a busy range."""
    for low, high in gaps:
        if size >= LARGE:
            starts = {round_up(x, BANK_CYCLE) for x in (low, *(end for _, end in busy))}
        else:
            starts = {x - size for x in (high, *(start for start, _ in busy))}
        yield from (start for start in starts if low <= start <= high - size)
