"""A plan in words: what each kernel fuses, how its axes are cut, and what it holds at once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from ascend_xla_backend.tiler.affine import Axis
from ascend_xla_backend.tiler.graph import Node
from ascend_xla_backend.tiler.nodes import working
from ascend_xla_backend.tiler.plan import Kernel, PlainSchedule, Plan
from ascend_xla_backend.tiler.terms import Term


def describe_plan(plan: Plan, schedule: PlainSchedule) -> str:
    pairs = zip(plan.kernels, schedule, strict=True)
    return "\n".join(line for kernel, choice in pairs for line in _lines(kernel, choice))


def largest_block(kernel: Kernel, choice: Sequence[int]) -> tuple[int, Term]:
    """The most bytes of one value that a vector core handles in a step, and that value."""
    nest, sizes = kernel.loops.nest, _sizes(kernel, choice)
    handled = [x for term in nest.terms if term.kind != "dot" for x in (term, *term.operands)]
    handled = [x for x in handled if x.kind != "load"] + [store.value for store in nest.stores]
    blocks = ((prod(sizes[a] for a in x.axes) * working(x.dtype).itemsize, x) for x in handled)
    return max(blocks, key=lambda pair: pair[0])


def _sizes(kernel: Kernel, choice: Sequence[int]) -> dict[Axis, int]:
    loops, recurrence = kernel.loops, kernel.loops.nest.recurrence
    sizes = {axis: axis.size for axis in loops.axes} | ({recurrence.time: 1} if recurrence else {})
    return sizes | dict(zip(loops.tiled, kernel.tiling(choice).blocks, strict=True))


def _lines(kernel: Kernel, choice: Sequence[int]) -> Iterator[str]:
    nest, sizes = kernel.loops.nest, _sizes(kernel, choice)
    steps = prod(-(-axis.size // sizes[axis]) for axis in nest.parallel)
    work = {x.node.operation.path: x.node.operation.name for x in nest.terms if x.operands}
    fused = (name + f" x{n}" * (n > 1) for name, n in Counter(work.values()).items())
    yield f"{kernel.name}: {steps} parallel steps, {kernel.tiling(choice).buffers} in flight"
    yield f"  reads   {_types(x.node for x in nest.of_kind('load'))}"
    yield f"  writes  {_types(store.access.node for store in nest.stores)}"
    yield f"  fuses   {', '.join(fused) or 'only a copy'}"
    if nest.recurrence:
        yield f"  carries {_types(store.access.node for store in nest.recurrence.initial)}"
    for axis in kernel.loops.axes:
        yield f"  axis    {axis.size:,} {_role(kernel, axis)}, " + (
            f"in blocks of {sizes[axis]:,}" if sizes[axis] < axis.size else "whole"
        )
    largest = largest_block(kernel, choice)[0] / 1024
    yield f"  blocks  up to {largest:,.1f} KiB, for a buffer of {kernel.chip.capacity('UB') >> 10} KiB"


def _role(kernel: Kernel, axis: Axis) -> str:
    nest = kernel.loops.nest
    if axis in nest.parallel:
        return "parallel"
    if nest.recurrence and axis == nest.recurrence.time:
        return "scanned"
    if any(axis in x.bound for x in kernel.loops.followers):
        return "reduced in one pass"
    return "reduced" if any(axis in x.bound for x in nest.terms) else "serial"


def _types(nodes: Iterator[Node]) -> str:
    names = (f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in dict.fromkeys(nodes))
    return " ".join(names) or "nothing"
