"""Splits tiles into pieces small enough that one instruction's operands fit the Unified Buffer.

A large result becomes a concatenation of its pieces. Its users take slices of that, which the
simplifier resolves to the pieces themselves, so the large tile is never built.
"""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce
from math import prod

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import (
    ELEMENTWISE,
    REDUCTIONS,
    RESIZING,
    Kind,
    Op,
    Shape,
    spans,
)
from ascend_xla_backend.kernel.ir.pieces import MAX_ROWS, MAX_WIDTH, MIN_WIDTH, largest_tile
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.limits import INT4_REPEAT
from ascend_xla_backend.program.memory import temporary
from ascend_xla_backend.program.program import BLOCK_BYTES

_SPLIT = ELEMENTWISE | {Kind.LOAD, Kind.STORE, Kind.STORE_ADD, Kind.TRANSPOSE}


def split_tiles(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, partial(_rule, largest_tile(chip)))


def _rule(elements: int, builder: Simplifier, op: Op) -> Op:
    if op.kind in REDUCTIONS:
        return _split_reduction(builder, op, _piece_shape(op.input.shape, elements))
    if op.kind in RESIZING:
        return _split_resizing(builder, op, elements)
    if op.kind is Kind.RESHAPE and prod(op.shape) > 2 * elements:  # a sort's pairs are never split
        return _reshape_in_memory(builder, op, elements)
    if op.kind not in _SPLIT:
        return builder.copy(op)
    size = _piece_shape(op.shape, elements)
    if op.kind is Kind.TRANSPOSE:
        rows, columns = _piece_shape(op.input.shape, elements)
        size = min(size[0], columns), min(size[1], rows)
    pieces = _pieces(op.shape, size, partial(_piece, builder, op))
    if op.written:
        return op
    return _joined(builder, pieces)


def _piece_shape(shape: Shape, elements: int) -> Shape:
    """The shape of a tile's pieces: powers of two, so that different tiles' pieces line up."""
    rows, columns = (1 << (size - 1).bit_length() for size in shape)
    width = min(columns, elements, MAX_WIDTH, max(MIN_WIDTH, elements // rows))
    height = min(rows, MAX_ROWS, max(1, elements // max(width, BLOCK_BYTES)))
    return height, width


def _pieces(shape: Shape, size: Shape, build: Callable[[int, int, int, int], Op]) -> list[list[Op]]:
    """Calls `build` with the corner and the shape of each piece, row by row."""
    return [
        [build(row, column, rows, columns) for column, columns in spans(shape[1], size[1])]
        for row, rows in spans(shape[0], size[0])
    ]


def _piece(builder: Simplifier, op: Op, row: int, column: int, rows: int, columns: int) -> Op:
    """Emits `op` for one rectangle of its result."""
    if op.kind is Kind.TRANSPOSE:
        return builder.transpose(builder.slice(op.input, column, row, columns, rows))
    windows = [window.part(row, column, rows, columns) for window in op.windows]
    values = [builder.part(x, row, column, rows, columns) for x in op.values]
    if op.kind is Kind.BROADCAST:
        return builder.expand(values[0], (rows, columns), op.dtype)
    return builder.emit(op.kind, [*windows, *values], (rows, columns), op.dtype)


def _split_resizing(builder: Simplifier, op: Op, elements: int) -> Op:
    """Splits an operation whose result has more or fewer columns than its operand."""
    x = op.input
    ratio = Fraction(x.shape[1], op.shape[1])
    height, width = _piece_shape(max(x.shape, op.shape), elements)
    if op.kind in (Kind.PACK, Kind.UNPACK) and max(x.shape, op.shape)[1] % INT4_REPEAT:
        width = min(width, INT4_REPEAT)
    # On the narrower side too, a piece has whole blocks of words.
    width = max(
        int(width / max(ratio, Fraction(1))), BLOCK_BYTES // size_of("f32") * ratio.denominator
    )

    def piece(row: int, column: int, rows: int, columns: int) -> Op:
        source = builder.slice(x, row, int(column * ratio), rows, int(columns * ratio))
        if op.kind is not Kind.REPEAT:
            return builder.emit(op.kind, [source], (rows, columns), op.dtype, op.attribute)
        values = builder.transpose(builder.reshape(source, (1, prod(source.shape))))
        spread = builder.expand(values, (values.shape[0], ratio.denominator), op.dtype)
        return builder.reshape(spread, (rows, columns))

    return _joined(builder, _pieces(op.shape, (height, width), piece))


def _reshape_in_memory(builder: Simplifier, op: Op, elements: int) -> Op:
    window = temporary(op.input.shape, op.dtype)
    _rule(elements, builder, Op(Kind.STORE, (window, op.input), window.shape, op.dtype))
    rows, columns = op.shape
    window = replace(window, rows=rows, columns=columns, stride=columns)
    return _rule(elements, builder, Op(Kind.LOAD, (window,), op.shape, op.dtype))


def _joined(builder: Simplifier, pieces: list[list[Op]]) -> Op:
    return builder.concat([builder.concat(row, 1) for row in pieces], 0)


def _split_reduction(builder: Simplifier, op: Op, size: Shape) -> Op:
    def reduce_piece(row: int, column: int, rows: int, columns: int) -> Op:
        return builder.reduce(op.kind, builder.slice(op.input, row, column, rows, columns), op.axis)

    lines = _pieces(op.input.shape, size, reduce_piece)
    if op.axis == 0:
        lines = [list(column) for column in zip(*lines, strict=True)]
    combine = partial(builder.elementwise, Kind.ADD if op.kind is Kind.SUM else Kind.MAX)
    return builder.concat([reduce(combine, line) for line in lines], 1 - op.axis)
