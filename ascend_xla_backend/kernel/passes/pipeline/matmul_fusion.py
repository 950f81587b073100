"""Epilogue fusion: leaves sums of products, narrowing and storing to the cube.

Each saves a trip through global memory. A matmul is merged only into the sole user of its result.
"""

from collections.abc import Iterator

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
    for other, product in _summable_terms(builder, op, op):
        if not isinstance(other, Op):
            if other == 0:
                return product
        elif _is_summable(builder, other, op):
            return _joined(builder, op, other, product)
        elif other.kind is Kind.ADD and _only_feeds(builder, other, op):
            # (rest + earlier) + product becomes rest + (earlier + product).
            for rest, earlier in _summable_terms(builder, other, op, first_term_first=True):
                total = _joined(builder, op, earlier, product)
                builder.users[total] = 1
                return builder.emit(Kind.ADD, [rest, total], op.shape, op.dtype)
    return None


def _summable_terms(
    builder: Simplifier, add: Op, user: Op, first_term_first: bool = False
) -> Iterator[tuple[Value, Op]]:
    """Yields each term of `add` that the cube could sum, after the other term."""
    a, b = add.values
    for other, term in ((b, a), (a, b)) if first_term_first else ((a, b), (b, a)):
        if isinstance(term, Op) and _is_summable(builder, term, user):
            yield other, term


_FUSIONS = {Kind.CONVERT: _fuse_narrowing, Kind.STORE: _fuse_store, Kind.ADD: _fuse_sum}
