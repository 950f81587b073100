"""Cuts tiles into pieces small enough that any one instruction's operands fit the Unified Buffer.

A large result becomes a concatenation of its pieces. Its users take slices of that, which the
simplifier resolves to the pieces themselves, so the large tile is never built.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.tiles import ELEMENTWISE, REDUCTIONS, Kernel, Op, Shape, spans
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import BLOCK_BYTES

MAX_ROWS = 128  # a machine instruction repeats at most 255 times, often once for each row
MIN_WIDTH = 256  # global memory moves long rows fastest
MAX_WIDTH = 2048  # a view may overhang its tile by a row, which must fit in the reserved bytes
PIECES_AT_ONCE = 5


def cut(kernel: Kernel, chip: Chip) -> Kernel:
    elements = 1 << (chip.capacity("UB") // PIECES_AT_ONCE // 4).bit_length() - 1
    return rewrite(kernel, partial(_rule, elements))


def _piece_shape(shape: Shape, elements: int) -> Shape:
    """Powers of two, so that the pieces of different tiles share their edges."""
    rows, columns = (1 << (size - 1).bit_length() for size in shape)
    width = min(columns, elements, MAX_WIDTH, max(MIN_WIDTH, elements // rows))
    return min(rows, MAX_ROWS, max(1, elements // max(width, BLOCK_BYTES))), width


def _pieces(shape: Shape, size: Shape, build: Callable[..., Op]) -> list[list[Op]]:
    return [
        [build(row, column, rows, columns) for column, columns in spans(shape[1], size[1])]
        for row, rows in spans(shape[0], size[0])
    ]


def _rule(elements: int, builder: Simplifier, op: Op) -> Op:
    if op.name in REDUCTIONS:
        return _reduce(builder, op, _piece_shape(op.operands[0].shape, elements))
    if op.name not in (*ELEMENTWISE, "load", "store", "transpose"):
        return builder.copy(op)

    def piece(row: int, column: int, rows: int, columns: int) -> Op:
        if op.name == "transpose":
            return builder.transpose(builder.slice(op.operands[0], column, row, columns, rows))
        operands: list[Any] = [
            x.part(row, column, rows, columns)
            if isinstance(x, Window)
            else builder.part(x, row, column, rows, columns)
            for x in op.operands
        ]
        if op.name == "broadcast":
            return builder.expand(operands[0], (rows, columns), op.dtype)
        return builder.emit(op.name, operands, (rows, columns), op.dtype)

    size = _piece_shape(op.shape, elements)
    if op.name == "transpose":
        source = _piece_shape(op.operands[0].shape, elements)
        size = min(size[0], source[1]), min(size[1], source[0])
    pieces = _pieces(op.shape, size, piece)
    if op.name == "store":
        return op
    return builder.concat([builder.concat(row, 1) for row in pieces], 0)


def _reduce(builder: Simplifier, op: Op, size: Shape) -> Op:
    [x], axis = op.operands, op.attribute
    partials = _pieces(
        x.shape, size, lambda *at: builder.reduce(op.name, builder.slice(x, *at), axis)
    )
    lines = partials if axis == 1 else list(map(list, zip(*partials, strict=True)))
    combine = partial(builder.elementwise, "add" if op.name == "sum" else "max")
    return builder.concat([reduce(combine, line) for line in lines], 1 - axis)
