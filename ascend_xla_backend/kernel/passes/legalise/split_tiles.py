"""Splits tiles into pieces small enough that one instruction's operands fit the Unified Buffer.

A large result becomes a concatenation of its pieces. Its users take slices of that, which the
simplifier resolves to the pieces themselves, so the large tile is never built.
"""

from collections.abc import Callable
from functools import partial, reduce

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import ELEMENTWISE, REDUCTIONS, Kind, Op, Shape, spans
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.program import BLOCK_BYTES

MAX_ROWS = 128  # a machine instruction repeats at most 255 times, often once for each row
MIN_WIDTH = 256  # global memory moves long rows fastest
MAX_WIDTH = 2048  # a view may overhang its tile by a row, which must fit in the reserved bytes
PIECES_AT_ONCE = 5

_SPLIT = ELEMENTWISE | {Kind.LOAD, Kind.STORE, Kind.STORE_ADD, Kind.TRANSPOSE}


def split_tiles(kernel: TileKernel, chip: Chip) -> TileKernel:
    most = chip.capacity("UB") // PIECES_AT_ONCE // size_of("f32")
    elements = 1 << (most.bit_length() - 1)  # rounded down to a power of two
    return rewrite(kernel, partial(_rule, elements))


def _rule(elements: int, builder: Simplifier, op: Op) -> Op:
    if op.kind in REDUCTIONS:
        return _split_reduction(builder, op, _piece_shape(op.input.shape, elements))
    if op.kind not in _SPLIT:
        return builder.copy(op)
    size = _piece_shape(op.shape, elements)
    if op.kind is Kind.TRANSPOSE:
        rows, columns = _piece_shape(op.input.shape, elements)
        size = min(size[0], columns), min(size[1], rows)
    pieces = _pieces(op.shape, size, partial(_piece, builder, op))
    if op.written:
        return op
    return builder.concat([builder.concat(row, 1) for row in pieces], 0)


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


def _split_reduction(builder: Simplifier, op: Op, size: Shape) -> Op:
    def reduce_piece(row: int, column: int, rows: int, columns: int) -> Op:
        return builder.reduce(op.kind, builder.slice(op.input, row, column, rows, columns), op.axis)

    lines = _pieces(op.input.shape, size, reduce_piece)
    if op.axis == 0:
        lines = [list(column) for column in zip(*lines, strict=True)]
    combine = partial(builder.elementwise, Kind.ADD if op.kind is Kind.SUM else Kind.MAX)
    return builder.concat([reduce(combine, line) for line in lines], 1 - op.axis)
