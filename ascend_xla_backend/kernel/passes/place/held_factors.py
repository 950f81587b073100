"""Chooses the read-only factors that stay in L1 for a whole basic block.

Several gemms may read one matrix, each in panels of its own: tokens for two projections, or a
page of latents as keys and then as values. Held whole, it is loaded once.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.gemm import Gemm
from ascend_xla_backend.kernel.passes.schedule.gemm_tiling import GemmShape, GemmTiling
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.limits import MAX_SIDE
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import fractal_side

LEAST_BYTES = 32 * 1024  # a smaller factor seldom leaves the ring before its next use
MOST_SHARE = 3 / 4  # of L1
LEAST_GAIN = 1.05  # in estimated speed


def first_column(window: Window) -> Window:
    """Returns what is common to all windows that are the first columns of one matrix."""
    return replace(window, columns=1)


def widest(windows: Iterable[Window]) -> dict[Window, Window]:
    """Returns the widest of the windows for each `first_column`."""
    return {first_column(x): x for x in sorted(windows, key=lambda window: window.columns)}


def choose_held(gemms: Sequence[Gemm], chip: Chip, l1_bytes: int) -> list[Window]:
    """Returns the factors to hold. The gemms are tiled for what they leave of `l1_bytes`."""
    factors = [x.window for gemm in gemms for product in gemm.products for x in product]
    factors = [x for x in factors if x.tensor.read_only and x.valid_columns is None]
    matrices = widest(factors)
    options: list[list[Window]] = [[]]
    for key, uses in Counter(map(first_column, factors)).most_common():
        matrix = matrices[key]
        held = [*options[-1], matrix]
        is_worthwhile = uses > 1 and _bytes([matrix]) >= LEAST_BYTES
        if (
            is_worthwhile
            and max(matrix.shape) <= MAX_SIDE
            and _bytes(held) <= MOST_SHARE * l1_bytes
        ):
            options.append(held)
    if len(options) == 1:
        return []
    return min(options, key=lambda x: _cycles(gemms, x, chip, l1_bytes) * (LEAST_GAIN if x else 1))


def _bytes(windows: Iterable[Window]) -> int:
    """Returns their size in whole fractals."""

    def size(window: Window) -> int:
        rows, columns = (round_up(side, fractal_side(window.dtype)) for side in window.shape)
        return rows * columns * size_of(window.dtype)

    return sum(map(size, windows))


def _cycles(gemms: Sequence[Gemm], held: Sequence[Window], chip: Chip, l1_bytes: int) -> float:
    """Returns the estimated time of the gemms, with half of their loads and matmuls overlapped."""
    keys = set(map(first_column, held))
    lines: float = _bytes(held)
    computing = 0.0
    for gemm in gemms:
        tiling = GemmTiling.of(GemmShape.of(gemm), chip, l1_bytes - _bytes(held))
        computing += tiling.computing
        for side, traffic in enumerate(tiling.traffic):
            passes = [first_column(product[side].window) not in keys for product in gemm.products]
            if not all(passes) and (tiling.is_looped or tiling.is_deep):
                return float("inf")  # a panel's place in a held factor must be a constant
            lines += traffic.lines * sum(passes) / len(passes)
    loading = lines / chip.estimates.tiling_cube_load_rate
    return max(computing, loading) + min(computing, loading) / 2
