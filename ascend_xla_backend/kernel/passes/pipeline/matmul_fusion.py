"""Epilogue fusion: leaves sums of products, scaling, narrowing and storing to the cube.

Each saves a trip through global memory. A matmul is merged only into the sole user of its result,
and only if that changes no number.
"""

import math

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Scale, Value, is_column, operations
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.limits import is_exact_scale, is_stride_legal


def fuse_matmuls(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, _rule) if any(operations(kernel.body, Kind.MATMUL)) else kernel


def _rule(builder: Simplifier, op: Op) -> Op:
    fuse = _FUSIONS.get(op.kind)
    fused = fuse(builder, op) if fuse else None
    return fused or builder.copy(op)


def _only_feeds(builder: Simplifier, x: Op, user: Op) -> bool:
    return builder.users[x] == 1 and x.shape == user.shape


def _is_fusible(builder: Simplifier, x: Op, user: Op) -> bool:
    return x.kind is Kind.MATMUL and _only_feeds(builder, x, user)


def _is_summable(builder: Simplifier, x: Op, user: Op) -> bool:
    """Whether `x` is a fusible product that still has the accumulator's type."""
    return _is_fusible(builder, x, user) and x.dtype in ("f32", "i32")


def _joined(builder: Simplifier, user: Op, *products: Op) -> Op:
    """One matmul that sums `products`, in the type of `user`."""
    factors = [factor for product in products for factor in product.operands]
    return builder.emit(Kind.MATMUL, factors, user.shape, user.dtype)


def _fuse_conversion(builder: Simplifier, op: Op) -> Op | None:
    return _fuse_narrowing(builder, op) or _fuse_scaling(builder, op)


def _fuse_narrowing(builder: Simplifier, op: Op) -> Op | None:
    narrows = op.input.dtype == "f32" and op.dtype in ("f16", "bf16")
    return (
        _joined(builder, op, op.input) if narrows and _is_fusible(builder, op.input, op) else None
    )


def _fuse_scaling(builder: Simplifier, op: Op) -> Op | None:
    """The Fixpipe multiplies by a constant, on the way from int32 to float16, or to int8."""
    if op.dtype not in ("f16", "i8"):
        return None
    x = _unrounded(builder, op) if op.dtype == "i8" else op.input
    if not x:
        return None
    factor = 1.0
    if x.dtype == "f32" and _only_feeds(builder, x, op) and (scaled := _constant_factor(x)):
        x, factor = scaled
    if x.kind is Kind.CONVERT and x.dtype == "f32" and _only_feeds(builder, x, op):
        x = x.input
    is_possible = _is_summable(builder, x, op) and (x.dtype, op.dtype) != ("f32", "f16")
    if not (is_possible and is_exact_scale(factor)):
        return None
    return builder.emit(Kind.MATMUL, x.operands, op.shape, op.dtype, Scale(factor))


def _unrounded(builder: Simplifier, to_int8: Op) -> Op | None:
    """The float32 tile that is rounded for a conversion. That saturates, so may absorb a clip."""
    x = to_int8.input
    is_rounded = False
    while x.dtype == "f32" and _only_feeds(builder, x, to_int8):
        bound = _constant_operand(x)
        if x.kind is Kind.ROUND:
            is_rounded = True
        elif bound is None or not _is_implied_bound(x.kind, bound):
            break
        [x] = x.tiles
    return x if is_rounded else None


def _is_implied_bound(kind: Kind, bound: float) -> bool:
    return (kind is Kind.MAX and bound <= -128) or (kind is Kind.MIN and bound >= 127)


def _constant_factor(x: Op) -> tuple[Op, float] | None:
    """The tile and the constant of which `x` is exactly the product, if it is one."""
    constant = _constant_operand(x)
    if constant is None:
        return None
    if x.kind is Kind.MUL:
        return x.tiles[0], constant
    is_power_of_two = abs(math.frexp(constant)[0]) == 0.5
    if x.kind is Kind.DIV and isinstance(x.operands[0], Op) and is_power_of_two:
        return x.tiles[0], 1 / constant
    return None


def _constant_operand(x: Op) -> float | None:
    return next((float(np.float32(each)) for each in x.operands if isinstance(each, float)), None)


def _fuse_store(builder: Simplifier, op: Op) -> Op | None:
    if is_column(op.shape) or not _is_fusible(builder, op.input, op):
        return None
    if not is_stride_legal(op.window, "L0C"):
        return None
    operands = [op.window, *op.input.operands]
    return builder.emit(Kind.STORE_MATMUL, operands, op.shape, op.dtype, op.input.attribute)


def _fuse_sum(builder: Simplifier, op: Op) -> Op | None:
    a, b = op.values
    return _add_product(builder, op, a, b) or _add_product(builder, op, b, a)


def _add_product(builder: Simplifier, add: Op, other: Value, product: Value) -> Op | None:
    """`other + product` with less work for the vector unit, if `product` allows that."""
    if not (isinstance(product, Op) and _is_summable(builder, product, add)):
        return None
    if not isinstance(other, Op):
        return product if other == 0 else None
    if _is_summable(builder, other, add):
        return _joined(builder, add, other, product)
    if other.kind is not Kind.ADD or not _only_feeds(builder, other, add):
        return None
    # (rest + earlier) + product becomes rest + (earlier + product).
    for earlier, rest in (other.values, other.values[::-1]):
        if isinstance(earlier, Op) and _is_summable(builder, earlier, add):
            total = _joined(builder, add, earlier, product)
            builder.users[total] = 1
            return builder.emit(Kind.ADD, [rest, total], add.shape, add.dtype)
    return None


_FUSIONS = {Kind.CONVERT: _fuse_conversion, Kind.STORE: _fuse_store, Kind.ADD: _fuse_sum}
