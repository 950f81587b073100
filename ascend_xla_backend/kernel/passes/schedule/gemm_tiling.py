"""Chooses the tiles in which the cube computes a gemm, so that they fit its buffers."""

from dataclasses import dataclass, replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.gemm import Gemm
from ascend_xla_backend.kernel.ir.operations import Shape
from ascend_xla_backend.program.dtypes import ceil_div, round_up, size_of
from ascend_xla_backend.program.program import BLOCK_BYTES, FRACTAL_BYTES

MAX_SIDE = 128
MAX_PANEL = 512
LINE_BYTES = 512  # of L2
DEEP = 1024  # from here a tile's store is brief beside its matmuls, so it may fill all of L0C
MAX_UNROLLED = 32  # matmul instructions


def resident_bytes(chip: Chip) -> int:
    """The size of the top of L1, which is kept for forwarded results. The rest holds panels."""
    unit = 2 * FRACTAL_BYTES
    return chip.capacity("L1") // 4 // unit * unit


@dataclass(frozen=True)
class GemmTiling:
    """The sizes of a gemm's tiles at each level of the cube's memory."""

    chip: Chip
    tile: Shape  # of the result, in L0C
    is_looped: bool = False  # otherwise it is fully unrolled

    @classmethod
    def of(cls, gemm: Gemm, chip: Chip) -> "GemmTiling":
        side = MAX_SIDE
        while 2 * side * side * size_of("f32") > chip.capacity("L0C"):
            side //= 2
        rows, columns = gemm.result.shape
        depth = sum(product.depth for product in gemm.products)
        is_wide = depth >= DEEP or 2 * rows <= side
        height = min(rows, side)
        width = min(columns, 2 * side if is_wide else side)
        unrolled = cls(chip, (height, width))
        steps = sum(ceil_div(x.depth, unrolled.step(x.dtype)) for x in gemm.products)
        instructions = steps * ceil_div(rows, height) * ceil_div(columns, width)
        return replace(unrolled, is_looped=instructions > MAX_UNROLLED)

    def step(self, dtype: str) -> int:
        """The depth of one matmul instruction, such that L0A and L0B each hold two operands."""
        left_bytes, right_bytes = self._bytes_per_depth(dtype)
        most = min(
            self.chip.capacity("L0A") // 2 // left_bytes,
            self.chip.capacity("L0B") // 2 // right_bytes,
            self._deepest_panel(dtype),
        )
        return max(BLOCK_BYTES, most // BLOCK_BYTES * BLOCK_BYTES)

    def panel(self, dtype: str) -> int:
        """The depth of one load, such that L1 holds two of each factor.

        It is whole steps, unless those fall short of a line of L2: most lines would be read twice.
        """
        step = self.step(dtype)
        deepest = self._deepest_panel(dtype)
        line = LINE_BYTES // size_of(dtype)
        return max(step, deepest // step * step, line if line <= deepest else 0)

    def _deepest_panel(self, dtype: str) -> int:
        available = (self.chip.capacity("L1") - resident_bytes(self.chip)) // 2
        return min(MAX_PANEL, available // sum(self._bytes_per_depth(dtype)))

    def _bytes_per_depth(self, dtype: str) -> list[int]:
        """The bytes of one column of the left factor's tile, and of one row of the right's."""
        return [round_up(side, BLOCK_BYTES) * size_of(dtype) for side in self.tile]
