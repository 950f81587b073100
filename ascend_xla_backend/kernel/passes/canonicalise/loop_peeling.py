"""Takes the first and last turns out of a loop, if that leaves the others with no branch.

Kernels set up and finish under `pl.when(step == 0)` and the like. Later passes overlap and fuse
only what lies in one segment.
"""

from dataclasses import replace

from ascend_xla_backend.kernel.ir.tiles import Kernel
from ascend_xla_backend.kernel.passes.canonicalise.cloning import Cloner, is_straight
from ascend_xla_backend.program.control import For, While, walk
from ascend_xla_backend.program.scalars import Index


def peel(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_Peeler(kernel.body).run())


class _Peeler(Cloner):
    def loop(self, loop: For, start: Index, stop: Index) -> None:
        count = stop - start
        if not isinstance(count, int) or any(isinstance(x, For | While) for x in walk(loop.body)):
            return super().loop(loop, start, stop)
        for first, last in ((0, 0), (1, 0), (0, 1), (1, 1)):
            middle = start + first, stop - last
            if first + last < count and is_straight(self.rolled(loop, *middle).body):
                break
        else:
            return super().loop(loop, start, stop)
        if first:
            self.turn(loop, start)
        if first + last + 1 == count:
            self.turn(loop, middle[0])
        else:
            super().loop(loop, *middle)
        if last:
            self.turn(loop, stop - 1)
