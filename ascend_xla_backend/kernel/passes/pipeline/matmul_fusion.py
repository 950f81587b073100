"""Epilogue fusion: leaves sums of products, narrowing and storing to the cube.

Each saves a trip through global memory. A matmul is merged only into the sole user of its result.
"""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Value, is_column, operations
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite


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


def _fuse_narrowing(builder: Simplifier, op: Op) -> Op | None:
    narrows = op.input.dtype == "f32" and op.dtype in ("f16", "bf16")
    return (
        _joined(builder, op, op.input) if narrows and _is_fusible(builder, op.input, op) else None
    )


def _fuse_store(builder: Simplifier, op: Op) -> Op | None:
    if is_column(op.shape) or not _is_fusible(builder, op.input, op):
        return None
    return builder.emit(Kind.STORE_MATMUL, [op.window, *op.input.operands], op.shape, op.dtype)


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


_FUSIONS = {Kind.CONVERT: _fuse_narrowing, Kind.STORE: _fuse_store, Kind.ADD: _fuse_sum}
