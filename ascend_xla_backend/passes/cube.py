"""A matmul between windows as cube instructions: GM to L1, to L0A and L0B, to L0C, to GM."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.ir.dtypes import round_up, size_of
from ascend_xla_backend.ir.memory import Window
from ascend_xla_backend.ir.tiles import Op, Shape, spans
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction, Tile, fractal_side

MAX_SIDE = 128


class CubeEmitter:
    """Each buffer is used as a ring, so that a transfer seldom waits for the previous reader."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._next = dict.fromkeys(("L1", "L0A", "L0B", "L0C"), 0)

    def gemm(self, op: Op) -> Iterator[Instruction]:
        (c, a, b), (a_transposed, b_transposed) = op.operands, op.attribute
        m, n, k = c.rows, c.columns, a.rows if a_transposed else a.columns
        side, depth = self._tiling(a.dtype)
        in_l1: dict[Window, Tile] = {}

        def operand(
            buffer: str, window: Window, transposed: bool, *part: int
        ) -> Iterator[Instruction]:
            row, column, rows, columns = part
            window = window.part(column, row, columns, rows) if transposed else window.part(*part)
            if window not in in_l1:
                tile = self._take("L1", window.shape, window.dtype)
                for lost in [w for w, other in in_l1.items() if other.may_overlap(tile)]:
                    del in_l1[lost]
                in_l1[window] = tile
                yield Instruction("TLOAD", (tile, window), op.source)
            view = replace(in_l1[window], rows=rows, columns=columns, transposed=transposed)
            target = self._take(buffer, (rows, columns), window.dtype)
            yield Instruction("TEXTRACT", (target, view), op.source)

        for (row, rows), (column, columns) in product(spans(m, side), spans(n, side)):
            total = self._take("L0C", (rows, columns), c.dtype)
            for start, length in spans(k, depth):
                left = list(operand("L0A", a, a_transposed, row, start, rows, length))
                right = list(operand("L0B", b, b_transposed, start, column, length, columns))
                yield from left + right
                operands = total, left[-1].operands[0], right[-1].operands[0]
                yield Instruction("TMATMUL_ACC" if start else "TMATMUL", operands, op.source)
            yield Instruction("TSTORE", (c.part(row, column, rows, columns), total), op.source)

    def _tiling(self, dtype: str) -> tuple[int, int]:
        """The side of a result tile and the depth of a step, such that two of each fit."""
        side = MAX_SIDE
        while 2 * side * side * size_of("f32") > self.chip.capacity("L0C"):
            side //= 2
        room = min(self.chip.capacity("L0A"), self.chip.capacity("L0B")) // 2
        return side, room // (side * size_of(dtype)) // BLOCK_BYTES * BLOCK_BYTES

    def _take(self, buffer: str, shape: Shape, dtype: str) -> Tile:
        rows, pitch = (round_up(size, fractal_side(dtype)) for size in shape)
        size = rows * pitch * size_of(dtype)
        address = (
            self._next[buffer] if self._next[buffer] + size <= self.chip.capacity(buffer) else 0
        )
        self._next[buffer] = address + size
        return Tile(buffer, address, dtype, *shape, pitch)
