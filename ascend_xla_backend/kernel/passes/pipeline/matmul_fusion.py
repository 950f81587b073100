"""Leaves to the cube what it can do as it multiplies: sums of products, narrowing and storing.

Each saves a hand-off. A matmul is merged only into the sole user of its result.
"""

from typing import Any

from ascend_xla_backend.kernel.ir.tiles import Kernel, Op
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, is_column, rewrite
from ascend_xla_backend.program.control import walk


def fuse(kernel: Kernel) -> Kernel:
    has_matmul = any(isinstance(x, Op) and x.name == "matmul" for x in walk(kernel.body))
    return rewrite(kernel, _rule) if has_matmul else kernel


def _rule(builder: Simplifier, op: Op) -> Op:
    def is_open(x: Any, name: str = "matmul") -> bool:
        is_sole = isinstance(x, Op) and builder.users[x] == 1
        return is_sole and x.name == name and x.shape == op.shape

    def is_wide_product(x: Any) -> bool:
        return is_open(x) and x.dtype in ("f32", "i32")

    def joined(*products: Op) -> Op:
        factors = [x for product in products for x in product.operands]
        return builder.emit("matmul", factors, op.shape, op.dtype)

    if op.name == "convert" and op.dtype in ("f16", "bf16"):
        [x] = op.operands
        return joined(x) if is_open(x) and x.dtype == "f32" else builder.copy(op)
    if op.name == "store" and is_open(x := op.operands[1]) and not is_column(op.shape):
        return builder.emit("gemm", [op.operands[0], *x.operands], op.shape, op.dtype)
    for x, product in (op.operands, op.operands[::-1]) if op.name == "add" else ():
        if not is_wide_product(product):
            continue
        if not isinstance(x, Op) and x == 0:
            return product
        if is_wide_product(x):
            return joined(x, product)
        for earlier, rest in (x.operands, x.operands[::-1]) if is_open(x, "add") else ():
            if is_wide_product(earlier):
                total = joined(earlier, product)
                builder.users[total] = 1
                return builder.emit("add", [rest, total], op.shape, op.dtype)
    return builder.copy(op)
