"""Runs casts, comparisons and selects on a few long rows, in place of many short ones.

The PTO headers issue those a row at a time, even on a tile with no padding.
"""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Shape, is_aligned
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.kernel.passes.legalise.layout import CASTS
from ascend_xla_backend.program.limits import INT4_REPEAT

MAX_COLUMNS = 8192  # within a machine instruction's 255 repeats


def flatten_rows(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    factor = _rows_to_join(op) if op.opcode in (*CASTS, "TCMPS", "TSEL") else 1
    if factor == 1:
        return builder.copy(op)

    def flat(x: Op) -> Shape:
        return x.shape[0] // factor, x.shape[1] * factor

    operands = [_reshaped(builder, x, flat(x)) if isinstance(x, Op) else x for x in op.values]
    return _reshaped(builder, builder.instruction(op.pto, operands, flat(op), op.dtype), op.shape)


def _rows_to_join(op: Op) -> int:
    """Goes by shape alone, so that a mask is flattened where it is made and where it is used."""
    rows, columns = op.tiles[-1].shape
    are_bytes_dense = all(is_aligned(x.shape[1], "i8") for x in (op, *op.tiles) if x.dtype == "i8")
    if columns % 16 or not are_bytes_dense:
        return 1
    divisors = [n for n in range(1, rows + 1) if rows % n == 0]
    if op.opcode in ("TCVT_PACK", "TCVT_UNPACK"):
        divisors = [n for n in divisors if n * max(columns, op.shape[1]) % INT4_REPEAT == 0]
    return max((n for n in divisors if n * columns <= MAX_COLUMNS), default=1)


def _reshaped(builder: Simplifier, x: Op, shape: Shape) -> Op:
    if x.kind is Kind.CONSTANT and x.dtype == "u8":  # as a tile, its rows would be padded
        return builder.constant(x.elements.reshape(shape), x.dtype)
    return builder.reshape(x, shape)
