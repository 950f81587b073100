"""Describes a plan: what each kernel fuses, how its axes are tiled, and what it holds at once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from ascend_xla_backend.graph.ir.affine import LoopAxis
from ascend_xla_backend.graph.ir.nodes import Node
from ascend_xla_backend.graph.plan import FusedKernel, PlainSchedule, Plan
from ascend_xla_backend.program.dtypes import ceil_div


def describe_plan(plan: Plan, schedule: PlainSchedule) -> str:
    pairs = zip(plan.taking(schedule).kernels, schedule, strict=True)
    return "\n".join(line for kernel, choice in pairs for line in _lines(kernel, choice))


def _lines(kernel: FusedKernel, choice: Sequence[int]) -> Iterator[str]:
    nest = kernel.loops.nest
    sizes = kernel.sizes(choice)
    steps = prod(ceil_div(axis.size, sizes[axis]) for axis in nest.parallel)
    work = {x.node.operation.path: x.node.operation.name for x in nest.terms if x.operands}
    fused = (f"{name} x{n}" if n > 1 else name for name, n in Counter(work.values()).items())
    yield f"{kernel.name}: {steps} parallel steps, {choice[-1]} in flight"
    yield f"  reads   {_types(iter(nest.sources))}"
    yield f"  writes  {_types(store.access.node for store in nest.stores)}"
    yield f"  fuses   {', '.join(fused) or 'only a copy'}"
    if nest.recurrence:
        yield f"  carries {_types(store.access.node for store in nest.recurrence.initial)}"
    for axis in (axis for axis in kernel.loops.axes if axis.size > 1):
        is_tiled = sizes[axis] < axis.size
        how = f"in blocks of {sizes[axis]:,}" if is_tiled else "whole"
        yield f"  axis    {axis.size:,} {_role(kernel, axis, is_tiled)}, {how}"
    if largest := kernel.largest_block(choice):
        capacity = kernel.chip.capacity("UB") >> 10
        size = ceil_div(largest, 1024)
        yield f"  blocks  up to {size:,} KiB, passed through a buffer of {capacity} KiB"


def _role(kernel: FusedKernel, axis: LoopAxis, is_tiled: bool) -> str:
    nest = kernel.loops.nest
    if axis in nest.parallel:
        return "parallel"
    if nest.recurrence and axis == nest.recurrence.time:
        return "scanned"
    if is_tiled and any(axis in x.bound for x in kernel.loops.online_sums):
        return "reduced in one pass"
    return "reduced" if any(axis in x.bound for x in nest.terms) else "serial"


def _types(nodes: Iterator[Node]) -> str:
    names = (f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in dict.fromkeys(nodes))
    return " ".join(names) or "nothing"
