"""Gives each matmul to the cube, as a gemm from memory to memory.

The cube shares nothing with the vector cores but global memory. A factor that is not there
already is stored first, and a result that the vector cores need is loaded afterwards.
"""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.gemm import Factor, Product
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Transposed
from ascend_xla_backend.kernel.passes.canonicalise.constant_folding import is_known, values_of
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.memory import Window, constant_window, temporary


def offload_matmuls(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    if op.kind not in (Kind.MATMUL, Kind.STORE_MATMUL):
        return builder.copy(op)
    result = op.written or temporary(op.shape, op.dtype)
    products: list[Product] = []
    for a, b in zip(op.tiles[::2], op.tiles[1::2], strict=True):
        product = Product(_in_memory(builder, a, result), _in_memory(builder, b, result))
        deeper = _merged(products[-1], product) if products else None
        if deeper:
            products[-1] = deeper
        else:
            products.append(product)
    factors = [factor for product in products for factor in product]
    windows = [result, *(factor.window for factor in factors)]
    transposed = Transposed(tuple(factor.is_transposed for factor in factors))
    gemm = builder.emit(Kind.GEMM, windows, op.shape, op.dtype, transposed)
    return gemm if op.written else builder.load(result)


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
    if not (window and is_usable) or window.may_overlap(result):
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
    return Factor(first.window.lengthened(stored_axis, length), first.is_transposed)
