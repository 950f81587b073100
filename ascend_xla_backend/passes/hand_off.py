"""Gives each matmul to the cube, which shares nothing with the vector cores but global memory."""

from ascend_xla_backend.ir.dtypes import NUMPY
from ascend_xla_backend.ir.memory import Window, constant_window, temporary
from ascend_xla_backend.ir.tiles import Kernel, Op
from ascend_xla_backend.passes.folding import is_known, values_of
from ascend_xla_backend.passes.simplify import Simplifier, rewrite


def hand_off(kernel: Kernel) -> Kernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    if op.name != "matmul":
        return builder.copy(op)
    (a, a_transposed), (b, b_transposed) = (_in_memory(builder, x) for x in op.operands)
    result = temporary(op.shape, op.dtype)
    builder.emit("gemm", [result, a, b], op.shape, op.dtype, (a_transposed, b_transposed))
    return builder.load(result)


def _in_memory(builder: Simplifier, x: Op) -> tuple[Window, bool]:
    """A window that holds `x`, and whether transposed: the cube undoes that for free."""
    transposed = x.name == "transpose"
    x = x.operands[0] if transposed else x
    if is_known(x):
        return constant_window(values_of(x).astype(NUMPY[x.dtype]), x.dtype), transposed
    window = builder.home_of(x)
    if not window or (x.name != "load" and window.tensor.role != "temporary"):
        window = temporary(x.shape, x.dtype)
        builder.store(window, x)
    return window, transposed
