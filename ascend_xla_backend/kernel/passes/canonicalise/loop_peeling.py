"""Loop peeling: takes out a loop's first and last iterations, if the rest then have no branch.

Kernels set up and finish under `pl.when(step == 0)` and the like. Later passes overlap and fuse
only what lies in one basic block.
"""

from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Op
from ascend_xla_backend.kernel.passes.canonicalise.cloning import Cloner, is_straight
from ascend_xla_backend.program.control import For, While, walk
from ascend_xla_backend.program.scalars import Index

# How many iterations to take from the front and from the back, in the order that they are tried.
_PEELINGS = ((0, 0), (1, 0), (0, 1), (1, 1))


def peel_loops(kernel: TileKernel, chip: Chip) -> TileKernel:
    return replace(kernel, body=_Peeler(kernel.body).run())


class _Peeler(Cloner):
    def loop(self, loop: For[Op], start: Index, stop: Index) -> None:
        peeling = self._choose(loop, start, stop)
        if peeling is None:
            return super().loop(loop, start, stop)
        front, back = peeling
        if front:
            self.iteration(loop, start)
        if stop - start == front + back + 1:
            self.iteration(loop, start + front)
        else:
            super().loop(loop, start + front, stop - back)
        if back:
            self.iteration(loop, stop - 1)

    def _choose(self, loop: For[Op], start: Index, stop: Index) -> tuple[int, int] | None:
        """The least peeling that leaves an innermost loop with no branch."""
        trip_count = stop - start
        is_innermost = not any(isinstance(x, For | While) for x in walk(loop.body))
        if not (isinstance(trip_count, int) and is_innermost):
            return None
        for front, back in _PEELINGS:
            if front + back < trip_count:
                middle = self.rolled(loop, start + front, stop - back)
                if is_straight(middle.body):
                    return front, back
        return None
