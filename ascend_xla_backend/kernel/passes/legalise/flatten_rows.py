"""Runs casts, comparisons and selects on a few long rows, in place of many short ones.

The PTO headers issue those a row at a time, even on a tile with no padding.
"""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Shape
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite

MAX_COLUMNS = 8192  # within a machine instruction's 255 repeats


def flatten_rows(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    factor = _rows_to_join(op) if op.opcode in ("TCVT", "TCMPS", "TSEL") else 1
    if factor == 1:
        return builder.copy(op)

    def flat(x: Op) -> Shape:
        return x.shape[0] // factor, x.shape[1] * factor

    operands = [_reshaped(builder, x, flat(x)) if isinstance(x, Op) else x for x in op.values]
    return _reshaped(builder, builder.instruction(op.pto, operands, flat(op), op.dtype), op.shape)


def _rows_to_join(op: Op) -> int:
    """Goes by shape alone, so that a mask is flattened where it is made and where it is used."""
    rows, columns = op.tiles[-1].shape
    has_bytes = any(x.dtype == "i8" for x in (op, *op.tiles))
    if columns % (32 if has_bytes else 16):
        return 1
    divisors = (n for n in range(1, rows + 1) if rows % n == 0)
    return max((n for n in divisors if n * columns <= MAX_COLUMNS), default=1)


def _reshaped(builder: Simplifier, x: Op, shape: Shape) -> Op:
    if x.kind is Kind.RESHAPE:
        x = x.input
    if x.shape == shape:
        return x
    if x.kind is Kind.CONSTANT and x.dtype == "u8":  # as a tile, its rows would be padded
        return builder.constant(x.elements.reshape(shape), x.dtype)
    if x.kind is Kind.FILL:
        return builder.expand(x.values[0], shape, x.dtype)
    return builder.emit(Kind.RESHAPE, [x], shape, x.dtype)
