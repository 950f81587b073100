"""A plan in words: what each kernel fuses, how its axes are cut, and what it holds at once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from ascend_xla_backend.graph.ir.affine import Axis
from ascend_xla_backend.graph.ir.nodes import Node
from ascend_xla_backend.graph.plan import Kernel, PlainSchedule, Plan


def describe_plan(plan: Plan, schedule: PlainSchedule) -> str:
    pairs = zip(plan.kernels, schedule, strict=True)
    return "\n".join(line for kernel, choice in pairs for line in _lines(kernel, choice))


def _lines(kernel: Kernel, choice: Sequence[int]) -> Iterator[str]:
    nest, sizes = kernel.loops.nest, kernel.sizes(choice)
    steps = prod(-(-axis.size // sizes[axis]) for axis in nest.parallel)
    work = {x.node.operation.path: x.node.operation.name for x in nest.terms if x.operands}
    fused = (name + f" x{n}" * (n > 1) for name, n in Counter(work.values()).items())
    yield f"{kernel.name}: {steps} parallel steps, {choice[-1]} in flight"
    yield f"  reads   {_types(x.node for x in nest.of_kind('load'))}"
    yield f"  writes  {_types(store.access.node for store in nest.stores)}"
    yield f"  fuses   {', '.join(fused) or 'only a copy'}"
    if nest.recurrence:
        yield f"  carries {_types(store.access.node for store in nest.recurrence.initial)}"
    for axis in (axis for axis in kernel.loops.axes if axis.size > 1):
        is_cut = sizes[axis] < axis.size
        how = f"in blocks of {sizes[axis]:,}" if is_cut else "whole"
        yield f"  axis    {axis.size:,} {_role(kernel, axis, is_cut)}, {how}"
    if largest := kernel.largest_block(choice):
        room = kernel.chip.capacity("UB") >> 10
        yield f"  blocks  up to {-(-largest // 1024):,} KiB, passed through a buffer of {room} KiB"


def _role(kernel: Kernel, axis: Axis, is_cut: bool) -> str:
    nest = kernel.loops.nest
    if axis in nest.parallel:
        return "parallel"
    if nest.recurrence and axis == nest.recurrence.time:
        return "scanned"
    if is_cut and any(axis in x.bound for x in kernel.loops.followers):
        return "reduced in one pass"
    return "reduced" if any(axis in x.bound for x in nest.terms) else "serial"


def _types(nodes: Iterator[Node]) -> str:
    names = (f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in dict.fromkeys(nodes))
    return " ".join(names) or "nothing"
