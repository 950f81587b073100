"""Gives each matmul to the cube, as a gemm from memory to memory.

The cube shares nothing with the vector cores but global memory. A factor that is not there
already is stored first, and a result that the vector cores need is loaded afterwards. A load to
L1 holds its row stride in 16 bits, so a factor whose rows lie further apart is copied too. If the
rows themselves are that long, the gemm is split.
"""

from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.constant_folding import is_known, values_of
from ascend_xla_backend.kernel.ir.gemm import Factor, Product
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Transposed, spans
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.limits import MAX_L1_STRIDE, is_stride_legal
from ascend_xla_backend.program.memory import Window, constant_window, temporary

_PIECE = (MAX_L1_STRIDE + 1) // 2  # of a row that is too long


def offload_matmuls(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    if op.kind not in (Kind.MATMUL, Kind.STORE_MATMUL):
        return builder.copy(op)
    result = op.written or temporary(op.shape, op.dtype)
    lefts = op.tiles[::2]
    rights = op.tiles[1::2]
    for row, rows in _spans(lefts, axis=0):
        for column, columns in _spans(rights, axis=1):
            pairs = [
                (
                    _slice(builder, a, row, start, rows, depth),
                    _slice(builder, b, start, column, depth, columns),
                )
                for a, b in zip(lefts, rights, strict=True)
                for start, depth in max(_spans([a], axis=1), _spans([b], axis=0), key=len)
            ]
            gemm = _emit_gemm(builder, result.part(row, column, rows, columns), pairs, op.scale)
    return gemm if op.written else builder.load(result)


def _spans(factors: list[Op], axis: int) -> list[tuple[int, int]]:
    """The pieces of an axis. It has several if some factor is stored in long rows along it."""
    length = factors[0].shape[axis]
    is_along_rows = any(
        (x.kind is Kind.TRANSPOSE) == (axis == 0) and x.shape[1 - axis] > 1 for x in factors
    )
    return spans(length, _PIECE if is_along_rows and length > MAX_L1_STRIDE else length)


def _slice(builder: Simplifier, x: Op, row: int, column: int, rows: int, columns: int) -> Op:
    """A part of a factor. A transpose stays outermost, where the cube can take it over."""
    if x.kind is Kind.TRANSPOSE and x.shape != (rows, columns):
        return builder.transpose(builder.slice(x.input, column, row, columns, rows))
    return builder.slice(x, row, column, rows, columns)


def _emit_gemm(
    builder: Simplifier, result: Window, pairs: list[tuple[Op, Op]], scale: float | None
) -> Op:
    products: list[Product] = []
    for a, b in pairs:
        product = Product(_in_memory(builder, a, result), _in_memory(builder, b, result))
        deeper = _merged(products[-1], product) if products else None
        if deeper:
            products[-1] = deeper
        else:
            products.append(product)
    factors = [factor for product in products for factor in product]
    windows = [result, *(factor.window for factor in factors)]
    transposed = Transposed(tuple(factor.is_transposed for factor in factors), scale)
    return builder.emit(Kind.GEMM, windows, result.shape, result.dtype, transposed)


def _in_memory(builder: Simplifier, x: Op, result: Window) -> Factor:
    """Where the cube can read `x` while it writes `result`."""
    is_transposed = x.kind is Kind.TRANSPOSE
    if is_transposed:
        x = x.input
    if is_known(x):
        values = values_of(x).astype(NUMPY[x.dtype])
        return Factor(constant_window(values, x.dtype), is_transposed)
    window = builder.window_holding(x)
    is_usable = window and (x.kind is Kind.LOAD or window.tensor.role == "temporary")
    if not (window and is_usable and is_stride_legal(window, "L1")) or window.may_overlap(result):
        window = temporary(x.shape, x.dtype)
        builder.store(window, x)
    return Factor(window, is_transposed)


def _merged(first: Product, second: Product) -> Product | None:
    """One product for two whose factors are neighbours along the contracted axis."""
    left = _joined(first.left, second.left, axis=1)
    right = _joined(first.right, second.right, axis=0)
    return Product(left, right) if left and right else None


def _joined(first: Factor, second: Factor, axis: int) -> Factor | None:
    if first.is_transposed != second.is_transposed:
        return None
    stored_axis = 1 - axis if first.is_transposed else axis
    if not first.window.continues_into(second.window, stored_axis):
        return None
    length = first.shape[axis] + second.shape[axis]
    window = first.window.lengthened(stored_axis, length)
    window = replace(window, margins=first.window.margins + second.window.margins)
    return Factor(window, first.is_transposed) if is_stride_legal(window, "L1") else None
