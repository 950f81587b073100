"""Runs casts, comparisons and selects on a few long rows, in place of many short ones.

The PTO headers issue those a row at a time, even on a tile with no padding.
"""

from ascend_xla_backend.kernel.ir.tiles import Kernel, Op, Shape
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite

MAX_COLUMNS = 8192  # within a machine instruction's 255 repeats


def flatten(kernel: Kernel) -> Kernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    if op.name not in ("TCVT", "TCMPS", "TSEL"):
        return builder.copy(op)
    # It goes by shape alone, so that a mask is flattened where it is made and where it is used.
    rows, columns = op.tiles[-1].shape
    has_bytes = any(x.dtype == "i8" for x in (op, *op.tiles))
    joined = max(
        n for n in range(1, rows + 1) if rows % n == 0 and (n == 1 or n * columns <= MAX_COLUMNS)
    )
    if joined == 1 or columns % (32 if has_bytes else 16):
        return builder.copy(op)

    def flat(x: Op) -> Shape:
        return rows // joined, x.shape[1] * joined

    operands = [_reshaped(builder, x, flat(x)) if isinstance(x, Op) else x for x in op.operands]
    return _reshaped(builder, builder.emit(op.name, operands, flat(op), op.dtype), op.shape)


def _reshaped(builder: Simplifier, x: Op, shape: Shape) -> Op:
    x = x.operands[0] if x.name == "reshape" else x
    if x.shape == shape:
        return x
    if x.name == "constant" and x.dtype == "u8":  # as a tile, its rows would be padded
        return builder.constant(x.attribute.reshape(shape), x.dtype)
    if x.name == "fill":
        return builder.expand(x.operands[0], shape, x.dtype)
    return builder.emit("reshape", [x], shape, x.dtype)
