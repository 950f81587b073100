"""Gives each matmul to the cube, which shares nothing with the vector cores but global memory."""

from ascend_xla_backend.kernel.ir.tiles import Kernel, Op, Request
from ascend_xla_backend.kernel.passes.canonicalise.constant_folding import is_known, values_of
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.memory import Window, constant_window, temporary

Factor = tuple[Window, bool]  # and whether it is stored transposed: the cube undoes that for free


def hand_off(kernel: Kernel) -> Kernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    if op.name not in ("matmul", "gemm"):
        return builder.copy(op)
    result = op.written or temporary(op.shape, op.dtype)
    factors: list[Factor] = []
    for pair in zip(op.tiles[::2], op.tiles[1::2], strict=True):
        a, b = (_in_memory(builder, x, result) for x in pair)
        if (
            factors
            and (left := _joined(factors[-2], a, 1))
            and (right := _joined(factors[-1], b, 0))
        ):
            factors[-2:] = left, right
        else:
            factors += a, b
    windows, transposed = zip(*factors, strict=True)
    gemm = builder.emit("gemm", [result, *windows], op.shape, op.dtype, Request(transposed))
    return gemm if op.written else builder.load(result)


def _in_memory(builder: Simplifier, x: Op, result: Window) -> Factor:
    transposed = x.name == "transpose"
    x = x.operands[0] if transposed else x
    if is_known(x):
        return constant_window(values_of(x).astype(NUMPY[x.dtype]), x.dtype), transposed
    window = builder.home_of(x)
    is_usable = window and (x.name == "load" or window.tensor.role == "temporary")
    if not (window and is_usable) or window.may_overlap(result):
        window = temporary(x.shape, x.dtype)
        builder.store(window, x)
    return window, transposed


def _joined(first: Factor, second: Factor, axis: int) -> Factor | None:
    """One window for two that are neighbours along the summed `axis`."""
    (window, transposed), other = first, second[0]
    axis ^= transposed
    if transposed != second[1] or not window.continues_into(other, axis):
        return None
    return window.lengthened(axis, window.shape[axis] + other.shape[axis]), transposed
