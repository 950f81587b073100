"""Rough costs in cycles, by which the compiler orders work. They are not the timing model."""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.operations import VIEWS, Kind, Op
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.memory import Window


def bytes_of(x: Op | Window) -> int:
    rows, columns = x.shape
    return rows * columns * size_of(x.dtype)


def vector_cycles(op: Op, chip: Chip) -> int:
    """The vector core's time for an operation.

    Transfers count as much as arithmetic does, since a core with nothing else to do waits for them.
    """
    if op.kind in VIEWS or op.kind is Kind.GEMM:
        return 0
    largest = max(map(bytes_of, (op, *op.tiles)))
    return chip.estimates.kernel_start_up_cycles + largest // chip.estimates.kernel_vector_rate


def cube_cycles(op: Op, chip: Chip) -> int:
    """The cube's time for a gemm, which it runs for each of its two vector cores."""
    left_bytes = sum(map(bytes_of, op.windows[1::2]))
    multiplying = left_bytes * op.shape[1] // chip.estimates.kernel_product_rate
    transferring = sum(map(bytes_of, op.windows)) // chip.estimates.kernel_transfer_rate
    return 2 * max(multiplying, transferring)
