"""Turns a loop that only sums products of neighbouring blocks into one deep matmul.

The sum then stays in the cube's accumulator, and the vector cores never see it.
"""

from dataclasses import replace
from typing import Any

from ascend_xla_backend.kernel.ir.tiles import EFFECTS, Kernel, Op
from ascend_xla_backend.kernel.ir.variables import Body, substituted
from ascend_xla_backend.kernel.passes.canonicalise.cloning import is_straight
from ascend_xla_backend.kernel.passes.canonicalise.simplify import simplify
from ascend_xla_backend.program.control import Control, For, Let, map_regions, variables_read
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.scalars import name_of


def accumulate(kernel: Kernel) -> Kernel:
    body = _without_loops(kernel.body)
    return kernel if body == kernel.body else simplify(replace(kernel, body=body))


def _without_loops(body: Body) -> Body:
    result: list[Any] = []
    for item in body:
        item = map_regions(item, _without_loops) if isinstance(item, Control) else item
        result += (isinstance(item, For) and _as_one_turn(item)) or [item]
    return tuple(result)


def _as_one_turn(loop: For) -> list[Any] | None:
    """The sums, each made in one go. What is computed from them alone matters only at the end."""
    count, index = loop.stop - loop.start, name_of(loop.index)
    if not (isinstance(count, int) and count > 0 and is_straight(loop.body)):
        return None
    body: list[Any] = [item for item in loop.body if isinstance(item, Let)]
    if any(let.name.endswith("copy") or index in variables_read(let) for let in body):
        return None
    ops = [item for item in loop.body if isinstance(item, Op)]
    stores = [op for op in ops if op.written]
    sums = {op.operands[1] for op in stores if _is_sum(op, ops, stores)}
    final: dict[Op, Op | None] = {}  # each tile in the last turn, or None if that is out of reach
    for op in ops:
        if op in sums:
            old, product = sorted(op.operands, key=lambda x: x.name == "matmul")
            a, b = (_deepened(x, 1 - n, loop, count) for n, x in enumerate(product.operands))
            if not (a and b):
                return None
            operands: Any = replace(old), replace(product, operands=(a[-1], b[-1]))
            body += [*a, *b, *operands]
        else:
            operands = tuple(final.get(x, x) if isinstance(x, Op) else x for x in op.operands)
        is_stale = op.name == "load" and not op.is_repeatable
        if None in operands or is_stale or index in variables_read(op) or op.name == "extract":
            if op.name in EFFECTS:
                return None
            final[op] = None
        else:
            final[op] = replace(op, operands=operands)
            body.append(final[op])
    return body if sums else None


def _is_sum(store: Op, ops: list[Op], stores: list[Op]) -> bool:
    """Whether it is `window += a @ b`, and nothing else writes there."""
    window, total = store.operands
    terms = {x.name: x for x in total.tiles if x in ops}
    return (
        total.name == "add"
        and terms.keys() == {"load", "matmul"}
        and terms["load"].operands == (window,)
        and terms["matmul"].shape == total.shape
        and sum(window.may_overlap(other.written) for other in stores) == 1
    )


def _deepened(x: Op, axis: int, loop: For, count: int) -> list[Op] | None:
    """Operations that give every turn's `x` joined along `axis`, if they lie so in an input."""
    if x.name == "transpose":
        inner = _deepened(x.operands[0], 1 - axis, loop, count)
        return inner and [*inner, replace(x, operands=(inner[-1],), shape=inner[-1].shape[::-1])]
    if x.name != "load" or not x.is_repeatable:
        return None
    first, second = (
        substituted(x.operands[0], {name_of(loop.index): loop.start + n}) for n in (0, 1)
    )
    window: Window | None = first.continues_into(second, axis) and first.lengthened(
        axis, count * x.shape[axis]
    )
    return [replace(x, operands=(window,), shape=window.shape)] if window else None
