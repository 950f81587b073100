"""Where in the Unified Buffer a tile costs least: clear of recent work, and in the right banks."""

from collections import deque
from collections.abc import Iterable, Iterator

from ascend_xla_backend.program.dtypes import round_up

# Two sources are read in one cycle only if they lie half of this apart, modulo this.
BANK_CYCLE = 512
LARGE = 2048  # bytes. Smaller tiles keep to the top of the buffer, so as not to split it up
HORIZON = 4000  # cycles after which the bytes of a dead tile are surely idle

Span = tuple[int, int]


def slot_size(size: int) -> int:
    """A large tile's slot lets it start in either half of the banks."""
    return size if size < LARGE else round_up(size, BANK_CYCLE) + BANK_CYCLE


class Recency:
    """Remembers which bytes the pipes may still be reading.

    A load into those would wait, so this is what gives each transfer a buffer of its own.
    """

    def __init__(self) -> None:
        self.clock = 0
        self._reads: deque[tuple[int, Span, bool]] = deque()  # when, where, and whether by a store

    def note(self, span: Span, by_store: bool) -> None:
        self._reads.append((self.clock, span, by_store))

    def choose(self, gaps: Iterable[Span], size: int, is_loaded: bool) -> int | None:
        while self._reads and self._reads[0][0] < self.clock - HORIZON:
            self._reads.popleft()
        # Arithmetic follows arithmetic anyway, so only stores delay it.
        busy = {span: time for time, span, by_store in self._reads if is_loaded or by_store}

        def cost(start: int) -> tuple[int, int]:
            times = (t for (low, high), t in busy.items() if low < start + size and start < high)
            return max(times, default=-1), start if size >= LARGE else -start

        return min(_starts(gaps, busy, size), key=cost, default=None)


def _starts(gaps: Iterable[Span], busy: Iterable[Span], size: int) -> Iterator[int]:
    for low, high in gaps:
        if size >= LARGE:
            starts = {round_up(x, BANK_CYCLE) for x in (low, *(end for _, end in busy))}
        else:
            starts = {x - size for x in (high, *(start for start, _ in busy))}
        yield from (start for start in starts if low <= start <= high - size)
