"""Turns a loop that only sums products of neighbouring blocks into one deep matmul.

The sum then stays in the cube's accumulator, and the vector cores never see it.
"""

from dataclasses import replace
from typing import Any

from ascend_xla_backend.ir.control import (
    Body,
    Control,
    For,
    Let,
    map_regions,
    substituted,
    variables_read,
)
from ascend_xla_backend.ir.memory import Window
from ascend_xla_backend.ir.scalars import name_of
from ascend_xla_backend.ir.tiles import Kernel, Op
from ascend_xla_backend.passes.simplify import simplify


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
    count, index = loop.stop - loop.start, name_of(loop.index)
    lets = [item for item in loop.body if isinstance(item, Let)]
    ops = [item for item in loop.body if isinstance(item, Op)]
    stores = [op for op in ops if op.name in ("store", "extract")]
    is_plain = len(lets) + len(ops) == len(loop.body) and not any(
        let.name.endswith("copy") or index in variables_read(let) for let in lets
    )
    if not (is_plain and isinstance(count, int) and count > 0):
        return None
    body: list[Any] = list(lets)
    for store in stores:
        window, total = store.operands
        if total.name != "add" or total not in ops or index in variables_read(store):
            return None
        old, product = sorted(total.operands, key=lambda x: getattr(x, "name", "") == "matmul")
        is_own = (
            sum(other.operands[0].may_overlap(window) for other in stores if other.written) == 1
        )
        is_sum = old in ops and old.operands[:1] == (window,) and old.name == "load"
        if not (is_own and is_sum and product in ops and product.name == "matmul"):
            return None
        a, b = (_deepened(x, 1 - n, loop, count) for n, x in enumerate(product.operands))
        if not (a and b):
            return None
        old, product = replace(old), replace(product, operands=(a[-1], b[-1]))
        total = replace(total, operands=(old, product))
        body += [*a, *b, old, product, total, replace(store, operands=(window, total))]
    return body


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
