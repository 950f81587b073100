"""Rough costs in cycles, by which the compiler orders work. They are not the timing model."""

from ascend_xla_backend.kernel.ir.tiles import VIEWS, Op
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.memory import Window

ROUND_TRIP = 2000  # a store, a flag and a load, to the cube and back
_START_UP = 30
_VECTOR_BYTES, _TRANSFER_BYTES, _PRODUCT_BYTES = 192, 64, 8192  # in a cycle


def bytes_of(x: Op | Window) -> int:
    return x.shape[0] * x.shape[1] * size_of(x.dtype)


def vector_cycles(op: Op) -> int:
    """Transfers count as much as arithmetic does: a core that does nothing else waits for them."""
    if op.name in VIEWS or op.name == "gemm":
        return 0
    return _START_UP + max(map(bytes_of, (op, *op.tiles))) // _VECTOR_BYTES


def cube_cycles(gemm: Op) -> int:
    """For both of the vector cores that it serves."""
    products = sum(bytes_of(a) * gemm.shape[1] for a in gemm.operands[1::2]) // _PRODUCT_BYTES
    return 2 * max(products, sum(map(bytes_of, gemm.operands)) // _TRANSFER_BYTES)
