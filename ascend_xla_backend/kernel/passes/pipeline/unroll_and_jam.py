"""Puts several steps into one segment, so that one's transfers and matmuls hide behind another's.

`kernel.buffers` says how many. They are turns of an innermost loop or, in a kernel with no such
loop, neighbours along a parallel axis. Each gets its own buffers from the allocator, and what one
turn stores for the next stays on the core.
"""

from contextlib import suppress
from dataclasses import replace
from math import prod

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.tiles import Kernel, Op
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.kernel.passes.canonicalise.cloning import (
    Cloner,
    Diverges,
    Step,
    is_straight,
)
from ascend_xla_backend.kernel.passes.canonicalise.simplify import simplify
from ascend_xla_backend.program.control import For, walk
from ascend_xla_backend.program.scalars import Index, name_of

MAX_STATEMENTS = 2000  # in all the copies together, which bounds the time to compile
MAX_IMBALANCE = 1.15  # fewer and longer jobs share out less evenly


def interleave(kernel: Kernel, chip: Chip) -> Kernel:
    together = kernel.buffers
    if together == 1:
        return kernel
    if any(_is_worth_unrolling(x, together) for x in walk(kernel.body) if isinstance(x, For)):
        return simplify(replace(kernel, body=_Unroller(kernel.body, together).run()))
    if not (_is_small(kernel.body, together) and _stays_balanced(kernel, 2 * chip.groups)):
        return kernel
    # With matmuls, leave the axis a factor of two, by which to pair the vector cores.
    multiple = together * (2 if _has(kernel.body, "matmul") else 1)
    for number, (index, extent) in reversed(list(enumerate(kernel.parallel))):
        if isinstance(extent, int) and extent % multiple == 0:
            steps = [Step({name_of(index): index * together + n}) for n in range(together)]
            axes = list(kernel.parallel)
            axes[number] = index, extent // together
            with suppress(Diverges):
                body = Cloner(kernel.body, steps).run()
                return simplify(replace(kernel, parallel=tuple(axes), body=body))
    return kernel


def _has(body: Body, name: str) -> bool:
    return any(isinstance(item, Op) and item.name == name for item in walk(body))


def _is_small(body: Body, together: int) -> bool:
    return together * sum(1 for _ in walk(body)) <= MAX_STATEMENTS


def _stays_balanced(kernel: Kernel, cores: int) -> bool:
    extents = [extent for _, extent in kernel.parallel if isinstance(extent, int)]
    if len(extents) < len(kernel.parallel):
        return False
    alone, together = (-(-prod(extents) // (cores * n)) * n for n in (1, kernel.buffers))
    return together <= MAX_IMBALANCE * alone


def _is_worth_unrolling(loop: For, together: int) -> bool:
    count = loop.stop - loop.start
    return (
        (not isinstance(count, int) or count >= together)
        and is_straight(loop.body)
        and _is_small(loop.body, together)
        and _has(loop.body, "load")
        and not _has(loop.body, "extract")  # the scalar unit would wait for each turn anyway
    )


class _Unroller(Cloner):
    def __init__(self, body: Body, together: int) -> None:
        super().__init__(body)
        self.together = together

    def loop(self, loop: For, start: Index, stop: Index) -> None:
        if not _is_worth_unrolling(loop, self.together):
            return super().loop(loop, start, stop)
        builder, count = self.builder, stop - start
        if not isinstance(count, int):
            builder.append(self.rolled(loop, start, stop, self.together))
            left = builder.index("rem", builder.index("max", count, 0), self.together)
            return super().loop(loop, stop - left, stop)
        looped = 0 if count < 2 * self.together else count - count % self.together
        if looped:
            builder.append(self.rolled(loop, start, start + looped, self.together))
        for position in range(looped, count):
            self.turn(loop, start + position)
