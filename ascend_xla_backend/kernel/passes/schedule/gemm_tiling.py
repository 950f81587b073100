"""How the cube cuts a gemm to fit its buffers."""

from dataclasses import dataclass

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.tiles import Op, Shape
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import BLOCK_BYTES, FRACTAL_BYTES

MAX_SIDE = 128
MAX_PANEL = 512
DEEP = 1024  # from here a tile's store is brief beside its matmuls, so it may fill all of L0C
MAX_UNROLLED = 32  # matmul instructions


def resident_bytes(chip: Chip) -> int:
    """The top of L1, kept for chained results. The rest holds panels."""
    return chip.capacity("L1") // 4 // (2 * FRACTAL_BYTES) * 2 * FRACTAL_BYTES


def depth_of(gemm: Op, term: int) -> int:
    left: Window = gemm.operands[1 + 2 * term]
    return left.rows if gemm.attribute.transposed[2 * term] else left.columns


@dataclass(frozen=True)
class Tiling:
    chip: Chip
    tile: Shape  # of the result, in L0C
    is_looped: bool

    @classmethod
    def of(cls, gemm: Op, chip: Chip) -> "Tiling":
        depths = [depth_of(gemm, term) for term in range(len(gemm.operands) // 2)]
        side = MAX_SIDE
        while 2 * side * side * size_of("f32") > chip.capacity("L0C"):
            side //= 2
        rows, columns = gemm.shape
        is_wide = sum(depths) >= DEEP or 2 * rows <= side
        tile = min(rows, side), min(columns, side * (1 + is_wide))
        unrolled = cls(chip, tile, False)
        steps = (
            -(-depth // unrolled.step(a.dtype))
            for depth, a in zip(depths, gemm.operands[1::2], strict=True)
        )
        return cls(
            chip, tile, sum(steps) * -(-rows // tile[0]) * -(-columns // tile[1]) > MAX_UNROLLED
        )

    def step(self, dtype: str) -> int:
        """The depth of one matmul instruction, such that L0A and L0B each hold two."""
        rooms = (self.chip.capacity(buffer) // 2 for buffer in ("L0A", "L0B"))
        most = min(room // side for room, side in zip(rooms, self._line_bytes(dtype), strict=True))
        return max(BLOCK_BYTES, min(most, self._most_panel(dtype)) // BLOCK_BYTES * BLOCK_BYTES)

    def panel(self, dtype: str) -> int:
        """The depth of one load, such that L1 holds two of each factor."""
        step = self.step(dtype)
        return max(step, self._most_panel(dtype) // step * step)

    def _most_panel(self, dtype: str) -> int:
        room = (self.chip.capacity("L1") - resident_bytes(self.chip)) // 2
        return min(MAX_PANEL, room // sum(self._line_bytes(dtype)))

    def _line_bytes(self, dtype: str) -> list[int]:
        return [round_up(side, BLOCK_BYTES) * size_of(dtype) for side in self.tile]
