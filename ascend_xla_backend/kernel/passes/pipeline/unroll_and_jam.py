"""Unroll and jam: puts several steps in one basic block, so that their work can overlap.

This is the compiler's multiple buffering, and `kernel.buffers` says how many steps are joined.
They are iterations of an innermost loop or, in a kernel with no such loop, neighbours along a
parallel axis. Each gets its own buffers from the allocator, and what one iteration stores for the
next stays on the core. Steps are left apart if their joined code would take longer to fetch than
to run.
"""

from dataclasses import replace
from math import prod

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import ParallelAxis, TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, operations
from ascend_xla_backend.kernel.passes.canonicalise.cloning import (
    Cloner,
    DivergentCopies,
    Renaming,
    is_straight,
)
from ascend_xla_backend.kernel.passes.canonicalise.simplify import simplify
from ascend_xla_backend.kernel.passes.pipeline.code_estimates import code_size, overflows_cache
from ascend_xla_backend.kernel.passes.schedule.cost_estimates import vector_cycles
from ascend_xla_backend.program.control import Body, For, walk
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.scalars import Index, name_of

MAX_STATEMENTS = 2000  # in all the copies together, which bounds the time to compile
MAX_IMBALANCE = 1.15  # fewer and longer jobs share out less evenly


def unroll_and_jam(kernel: TileKernel, chip: Chip) -> TileKernel:
    factor = kernel.buffers
    if factor == 1:
        return kernel
    if any(_is_worth_unrolling(x, factor, chip) for x in walk(kernel.body) if isinstance(x, For)):
        return simplify(replace(kernel, body=_Unroller(kernel.body, factor, chip).run()), chip)
    if not (_is_small(kernel.body, factor, chip) and _stays_balanced(kernel, 2 * chip.groups)):
        return kernel
    for axis in reversed(kernel.parallel):
        jammed = _jam(kernel, axis)
        if jammed:
            return simplify(jammed, chip)
    return kernel


def _jam(kernel: TileKernel, axis: ParallelAxis) -> TileKernel | None:
    """The kernel with neighbouring steps along `axis` joined, if they can be."""
    factor = kernel.buffers
    # With matmuls, leave the axis a factor of two, by which to pair the vector cores.
    multiple = 2 * factor if _has(kernel.body, Kind.MATMUL) else factor
    if not isinstance(axis.extent, int) or axis.extent % multiple:
        return None
    positions = (axis.variable * factor + number for number in range(factor))
    copies = [Renaming({name_of(axis.variable): position}) for position in positions]
    try:
        body = Cloner(kernel.body, copies).run()
    except DivergentCopies:
        return None
    shorter = ParallelAxis(axis.variable, axis.extent // factor)
    parallel = tuple(shorter if other == axis else other for other in kernel.parallel)
    return replace(kernel, parallel=parallel, body=body)


def _has(body: Body[Op], kind: Kind) -> bool:
    return any(operations(body, kind))


def _is_small(body: Body[Op], factor: int, chip: Chip) -> bool:
    is_quick_to_compile = factor * sum(1 for _ in walk(body)) <= MAX_STATEMENTS
    return is_quick_to_compile and not _would_wait_for_code(body, factor, chip)


def _would_wait_for_code(body: Body[Op], factor: int, chip: Chip) -> bool:
    """Whether one copy fits the instruction cache, all do not, and their work cannot hide that."""
    size = code_size(body, chip)
    if overflows_cache(size, chip) or not overflows_cache(factor * size, chip):
        return False
    estimates = chip.estimates
    work = sum(vector_cycles(op, chip) for op in operations(body))
    work += estimates.kernel_round_trip_cycles * sum(1 for _ in operations(body, Kind.MATMUL))
    return size > work * estimates.kernel_fetch_rate


def _stays_balanced(kernel: TileKernel, cores: int) -> bool:
    """Whether the busiest core would have few more steps than it has now."""
    extents = [axis.extent for axis in kernel.parallel if isinstance(axis.extent, int)]
    if len(extents) < len(kernel.parallel):
        return False
    now = ceil_div(prod(extents), cores)
    jammed = ceil_div(prod(extents), cores * kernel.buffers) * kernel.buffers
    return jammed <= MAX_IMBALANCE * now


def _is_worth_unrolling(loop: For[Op], factor: int, chip: Chip) -> bool:
    trip_count = loop.stop - loop.start
    return (
        (not isinstance(trip_count, int) or trip_count >= factor)
        and is_straight(loop.body)
        and _is_small(loop.body, factor, chip)
        and _has(loop.body, Kind.LOAD)
        and not _has(loop.body, Kind.EXTRACT)  # the scalar unit would wait for each one anyway
    )


class _Unroller(Cloner):
    def __init__(self, body: Body[Op], factor: int, chip: Chip) -> None:
        super().__init__(body)
        self.factor = factor
        self.chip = chip

    def loop(self, loop: For[Op], start: Index, stop: Index) -> None:
        if not _is_worth_unrolling(loop, self.factor, self.chip):
            return super().loop(loop, start, stop)
        builder = self.builder
        trip_count = stop - start
        if not isinstance(trip_count, int):
            builder.append(self.rolled(loop, start, stop, self.factor))
            remainder = builder.index("rem", builder.index("max", trip_count, 0), self.factor)
            return super().loop(loop, stop - remainder, stop)
        looped = 0 if trip_count < 2 * self.factor else trip_count - trip_count % self.factor
        if looped:
            builder.append(self.rolled(loop, start, start + looped, self.factor))
        for position in range(looped, trip_count):
            self.iteration(loop, start + position)
