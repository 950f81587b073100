"""Turns a loop that only sums products of neighbouring blocks into one deep matmul.

The sum then stays in the cube's accumulator, and the vector cores never see it.
"""

from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import EFFECTS, Kind, Op, operations
from ascend_xla_backend.kernel.passes.canonicalise.cloning import is_straight
from ascend_xla_backend.kernel.passes.canonicalise.simplify import simplify
from ascend_xla_backend.program.control import (
    Body,
    Control,
    For,
    Let,
    Statement,
    map_regions,
    variables_read,
)
from ascend_xla_backend.program.limits import is_stride_legal
from ascend_xla_backend.program.scalars import name_of


def accumulate_matmuls(kernel: TileKernel, chip: Chip) -> TileKernel:
    body = _collapse_loops(kernel.body)
    return kernel if body == kernel.body else simplify(replace(kernel, body=body), chip)


def _collapse_loops(body: Body[Op]) -> Body[Op]:
    result: list[Statement[Op]] = []
    for statement in body:
        if isinstance(statement, Control):
            statement = map_regions(statement, _collapse_loops)
        collapsed = _as_one_iteration(statement) if isinstance(statement, For) else None
        result += collapsed or [statement]
    return tuple(result)


def _as_one_iteration(loop: For[Op]) -> list[Let | Op] | None:
    """The loop's effect as straight-line code, in which each sum is one matmul, if it has one.

    What is computed from the sums alone matters only in the last iteration.
    """
    trip_count = loop.stop - loop.start
    index = name_of(loop.index)
    if not (isinstance(trip_count, int) and trip_count > 0 and is_straight(loop.body)):
        return None
    lets = [statement for statement in loop.body if isinstance(statement, Let)]
    if any(let.name in ("copy", "fcopy") or index in variables_read(let) for let in lets):
        return None
    ops = list(operations(loop.body))
    stores = list(operations(loop.body, Kind.STORE))
    sums = {store.input for store in stores if _is_accumulation(store, ops, stores)}
    body: list[Let | Op] = [*lets]
    final: dict[Op, Op] = {}  # each tile as the last iteration has it
    unknown: set[Op] = set()  # the tiles for which that cannot be said
    for op in ops:
        if op in sums:
            whole_sum = _whole_sum(op, loop, trip_count)
            if not whole_sum:
                return None
            body += whole_sum
            final[op] = whole_sum[-1]
        elif _varies(op, index) or not unknown.isdisjoint(op.tiles):
            if op.kind in EFFECTS:
                return None
            unknown.add(op)
        else:
            operands = (final.get(x, x) if isinstance(x, Op) else x for x in op.operands)
            final[op] = op.with_operands(operands)
            body.append(final[op])
    return body if sums else None


def _varies(op: Op, index: str) -> bool:
    """Whether an operation may differ between iterations, even if its tiles do not."""
    may_be_stale = op.kind is Kind.LOAD and not op.is_rematerialisable
    return may_be_stale or op.kind is Kind.EXTRACT or index in variables_read(op)


def _is_accumulation(store: Op, ops: list[Op], stores: list[Op]) -> bool:
    """Whether a store is `window += a @ b`, and nothing else writes there."""
    total = store.input
    terms = {x.kind: x for x in total.tiles if x in ops}
    return (
        total.kind is Kind.ADD
        and terms.keys() == {Kind.LOAD, Kind.MATMUL}
        and terms[Kind.LOAD].window == store.window
        and terms[Kind.MATMUL].shape == total.shape
        and sum(store.window.may_overlap(other.window) for other in stores) == 1
    )


def _whole_sum(total: Op, loop: For[Op], trip_count: int) -> list[Op] | None:
    """Operations that add every iteration's product at once. The last gives the sum."""
    terms = {x.kind: x for x in total.tiles}
    a, b = terms[Kind.MATMUL].tiles
    left = _deepened(a, 1, loop, trip_count)
    right = _deepened(b, 0, loop, trip_count)
    if not (left and right):
        return None
    initial = replace(terms[Kind.LOAD])
    product = terms[Kind.MATMUL].with_operands([left[-1], right[-1]])
    return [*left, *right, initial, product, total.with_operands([initial, product])]


def _deepened(x: Op, axis: int, loop: For[Op], trip_count: int) -> list[Op] | None:
    """Operations that give every iteration's `x` joined along `axis`, if an input holds them so."""
    if x.kind is Kind.TRANSPOSE:
        inner = _deepened(x.input, 1 - axis, loop, trip_count)
        if not inner:
            return None
        rows, columns = inner[-1].shape
        return [*inner, replace(x, operands=(inner[-1],), shape=(columns, rows))]
    if x.kind is not Kind.LOAD or not x.is_rematerialisable:
        return None
    first = x.window.substituted({name_of(loop.index): loop.start})
    second = x.window.substituted({name_of(loop.index): loop.start + 1})
    if not first.continues_into(second, axis):
        return None
    window = first.lengthened(axis, trip_count * x.shape[axis])
    if not is_stride_legal(window, "L1"):  # it must be copied, which is better done block by block
        return None
    last = x.window.substituted({name_of(loop.index): loop.stop - 1})
    window = replace(window, margins=first.margins + last.margins)
    return [replace(x, operands=(window,), shape=window.shape)]
