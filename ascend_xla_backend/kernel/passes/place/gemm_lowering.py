"""Gemms as cube instructions: GM to L1, to L0A and L0B, to L0C, and back to GM or L1."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.tiles import Op, Shape, spans
from ascend_xla_backend.kernel.passes.schedule.gemm_tiling import Tiling, depth_of, resident_bytes
from ascend_xla_backend.program.control import For, If
from ascend_xla_backend.program.dtypes import FLOATS, round_up, size_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Instruction, Tile, fractal_side
from ascend_xla_backend.program.scalars import Index


@dataclass(frozen=True)
class _Panel:
    """Part of a factor in L1: `tile` from `corner` on, both as the matmul sees them."""

    tile: Tile
    corner: Shape = (0, 0)


class CubeEmitter:
    """Each buffer is used as a ring, so that a transfer seldom waits for the previous reader."""

    def __init__(self, chip: Chip, builder: Builder) -> None:
        self.chip, self.builder = chip, builder
        self._sizes = {buffer: chip.capacity(buffer) for buffer in ("L1", "L0A", "L0B", "L0C")}
        self._sizes["L1"] -= resident_bytes(chip)
        self._next = dict.fromkeys(self._sizes, 0)
        self._in_l1: dict[Window, Tile] = {}

    def prefetch(self, gemms: Iterable[Op]) -> None:
        """Loads the inputs that need no cutting, which it can do before the vector cores signal."""
        room = self._sizes["L1"] // 2
        for gemm in gemms:
            tiling = Tiling.of(gemm, self.chip)
            for number, window in enumerate(gemm.operands[1:] if tiling.tile == gemm.shape else ()):
                is_whole = depth_of(gemm, number // 2) <= tiling.panel(window.dtype)
                if is_whole and window.tensor.read_only and window not in self._in_l1:
                    room -= _footprint(window.shape, window.dtype)[1]
                    if room < 0:
                        return
                    self.builder.source = gemm.source
                    self._load(window)

    def forget_writable(self) -> None:
        """For when the vector cores may have changed memory."""
        self._in_l1 = {x: tile for x, tile in self._in_l1.items() if x.tensor.read_only}

    def gemm(self, gemm: Op) -> None:
        self.builder.source = gemm.source
        tiling, (rows, columns) = Tiling.of(gemm, self.chip), gemm.shape
        repeat = partial(self._repeat, tiling.is_looped)
        is_deep = depth_of(gemm, 0) >= 4 * tiling.panel(gemm.operands[1].dtype)

        def strip(row: Index, height: int) -> None:
            tile = partial(self._tile, gemm, tiling, row, height)
            repeat(columns, tiling.tile[1], 1 if is_deep else 2, tile)

        repeat(rows, tiling.tile[0], 1, strip)
        result = gemm.operands[0]
        self._in_l1 = {x: tile for x, tile in self._in_l1.items() if not x.may_overlap(result)}

    def _repeat(
        self, may_loop: bool, length: int, size: int, copies: int, emit: Callable[[Any, int], None]
    ) -> None:
        """Emits each piece of `length`. A loop takes `copies` a turn, each in its own buffers."""
        turn = size * copies
        looped = length // turn * turn if may_loop and length >= 2 * turn else 0
        if looped:
            index = self.builder.integer_variable()

            def one_turn() -> None:
                for copy in range(copies):
                    emit(index + copy * size, size)

            self._restart()
            self.builder.append(For(index, 0, looped, turn, self.builder.region(one_turn)))
            self._restart()
        for start, count in spans(length - looped, size):
            emit(looped + start, count)

    def _tile(
        self, gemm: Op, tiling: Tiling, row: Index, rows: int, column: Index, columns: int
    ) -> None:
        result, *factors = gemm.operands
        total = self._take("L0C", (rows, columns), "f32" if result.dtype in FLOATS else "i32")

        def multiply(term: int, start: Index, depth: int) -> None:
            (a, b), flips = (x[2 * term :][:2] for x in (factors, gemm.attribute.transposed))
            self._panel(a, flips[0], row, start, rows, depth)
            right = self._panel(b, flips[1], start, column, depth, columns)
            left = self._panel(a, flips[0], row, start, rows, depth)  # again, if that displaced it
            for at, length in spans(depth, tiling.step(a.dtype)):
                operands = (
                    total,
                    self._extract("L0A", left, (0, at), (rows, length)),
                    self._extract("L0B", right, (at, 0), (length, columns)),
                )
                begin, add = (Instruction(x, operands, gemm.source) for x in _MATMULS)
                done = 1 if term or at else start
                self.builder.append(
                    (add if done else begin)
                    if isinstance(done, int)
                    else If(done, (add,), (begin,))
                )

        for term, a in enumerate(factors[::2]):
            depth, panel = depth_of(gemm, term), tiling.panel(a.dtype)
            self._repeat(tiling.is_looped, depth, panel, 2, partial(multiply, term))
        if result.tensor.role == "resident":
            self._emit("TMOV", self._resident(result), total)
        else:
            self._emit("TSTORE", result.part(row, column, rows, columns), total)

    def _panel(
        self, factor: Window, transposed: bool, row: Any, column: Any, rows: int, columns: int
    ) -> _Panel:
        if factor.tensor.role == "resident":
            tile, corner = self._resident(factor), (row, column)
        else:
            part = (column, row, columns, rows) if transposed else (row, column, rows, columns)
            tile, corner = self._load(factor.part(*part)), (0, 0)
        if transposed:
            tile = replace(tile, rows=tile.columns, columns=tile.rows, transposed=True)
        return _Panel(tile, corner)

    def _resident(self, window: Window) -> Tile:
        assert isinstance(window.offset, int)
        address = self._sizes["L1"] + window.offset * size_of(window.dtype)
        return Tile("L1", address, window.dtype, *window.shape, window.stride)

    def _load(self, window: Window) -> Tile:
        if window not in self._in_l1:
            tile = self._take("L1", window.shape, window.dtype)
            self._in_l1 = {x: old for x, old in self._in_l1.items() if not old.may_overlap(tile)}
            self._in_l1[window] = tile
            self._emit("TLOAD", tile, window)
        return self._in_l1[window]

    def _extract(self, buffer: str, panel: _Panel, corner: Shape, shape: Shape) -> Tile:
        target = self._take(buffer, shape, panel.tile.dtype)
        start = (a + b for a, b in zip(panel.corner, corner, strict=True))
        self._emit("TEXTRACT", target, panel.tile, *(() if shape == panel.tile.shape else start))
        return target

    def _emit(self, name: str, *operands: Any) -> None:
        self.builder.append(Instruction(name, operands, self.builder.source))

    def _take(self, buffer: str, shape: Shape, dtype: str) -> Tile:
        pitch, size = _footprint(shape, dtype)
        address = self._next[buffer] if self._next[buffer] + size <= self._sizes[buffer] else 0
        self._next[buffer] = address + size
        return Tile(buffer, address, dtype, *shape, pitch)

    def _restart(self) -> None:
        self._next, self._in_l1 = dict.fromkeys(self._sizes, 0), {}


_MATMULS = "TMATMUL", "TMATMUL_ACC"


def _footprint(shape: Shape, dtype: str) -> tuple[int, int]:
    """A tile's pitch and bytes, in whole fractals."""
    rows, pitch = (round_up(size, fractal_side(dtype)) for size in shape)
    return pitch, rows * pitch * size_of(dtype)
