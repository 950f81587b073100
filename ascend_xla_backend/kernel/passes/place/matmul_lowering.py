"""Lowers the cube's gemms to instructions: GM to L1, to L0A and L0B, to L0C, and to GM or L1.

Each buffer is used as a ring, so that a transfer seldom waits for the previous reader. A factor
that several tiles use may be kept in L1, above the ring, and one that several gemms use may be
held there.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.builder import ScalarBuilder
from ascend_xla_backend.kernel.ir.gemm import Factor, Gemm, Product
from ascend_xla_backend.kernel.ir.kernels import PlacedKernel
from ascend_xla_backend.kernel.ir.machine import CallKind, CubeCall, MachineOp
from ascend_xla_backend.kernel.ir.operations import Shape, spans
from ascend_xla_backend.kernel.passes.place.handshakes import (
    OPERANDS_READY,
    RESULT_READY,
    Handshake,
    group_handshakes,
)
from ascend_xla_backend.kernel.passes.place.held_factors import choose_held, first_column, widest
from ascend_xla_backend.kernel.passes.schedule.gemm_tiling import (
    LEFT,
    RIGHT,
    GemmShape,
    GemmTiling,
    resident_bytes,
    ring_bytes,
)
from ascend_xla_backend.program.control import BasicBlock, Body, For, If, map_basic_blocks, walk
from ascend_xla_backend.program.dtypes import FLOATS, round_up, size_of
from ascend_xla_backend.program.memory import Tile, Window
from ascend_xla_backend.program.program import Instruction, fractal_side
from ascend_xla_backend.program.scalars import Index, Scalar

_CUBE_BUFFERS = ("L1", "L0A", "L0B", "L0C")


def lower_matmuls(kernel: PlacedKernel, chip: Chip) -> PlacedKernel:
    builder = ScalarBuilder[MachineOp]("c")
    calls = (x for x in walk(kernel.cube) if isinstance(x, CubeCall))
    forwards = any(x.tensor.role == "resident" for call in calls for x in call.operands)
    l1_bytes = chip.capacity("L1") - forwards * resident_bytes(chip)

    def lower_block(block: BasicBlock[MachineOp]) -> Body[MachineOp]:
        gemms = [x.gemm for x in block if isinstance(x, CubeCall) and x.kind is CallKind.GEMM]
        held = [] if forwards else choose_held(gemms, chip, l1_bytes)
        return builder.region(lambda: _CubeEmitter(chip, builder, l1_bytes, held).emit_block(block))

    return replace(kernel, cube=map_basic_blocks(kernel.cube, lower_block))


class _Interval(NamedTuple):
    """A range of a matrix's rows, columns or depth."""

    start: Index
    length: int


class _Panel(NamedTuple):
    """Part of a factor in L1: `tile` from `corner` on, both as the matmul sees them."""

    tile: Tile
    corner: tuple[Index, Index] = (0, 0)


class _FractalSize(NamedTuple):
    """The space that a tile takes in one of the cube's buffers, which hold whole fractals."""

    pitch: int
    size: int

    @classmethod
    def of(cls, shape: Shape, dtype: str) -> "_FractalSize":
        rows, pitch = (round_up(size, fractal_side(dtype)) for size in shape)
        return cls(pitch, rows * pitch * size_of(dtype))


def _overlap(a: Tile, b: Tile) -> bool:
    """Whether two tiles in one buffer share a fractal."""
    first, second = sorted((a, b), key=lambda tile: tile.address)
    return second.address < first.address + _FractalSize.of(first.shape, first.dtype).size


@dataclass
class _Ring:
    """A range of a buffer's bytes, which tiles take in turn."""

    buffer: str
    start: int
    end: int
    used: int = 0

    def take(self, shape: Shape, dtype: str) -> Tile:
        """Returns the next tile round the ring."""
        pitch, size = _FractalSize.of(shape, dtype)
        if self.start + self.used + size > self.end:
            self.used = 0
        self.used += size
        return Tile(self.buffer, self.start + self.used - size, dtype, *shape, pitch)


class _CubeEmitter:
    """Emits the instructions of one basic block, and remembers what they leave in L1."""

    def __init__(
        self, chip: Chip, builder: ScalarBuilder[MachineOp], l1_bytes: int, held: list[Window]
    ) -> None:
        self.chip = chip
        held_bytes = sum(_FractalSize.of(x.shape, x.dtype).size for x in held)
        self._l1_bytes = l1_bytes - held_bytes  # below any forwarded results or held factors
        above = _Ring("L1", self._l1_bytes, l1_bytes)
        self._held = {first_column(x): above.take(x.shape, x.dtype) for x in held}
        self._yet_to_load = widest(held)
        self.builder = builder
        self._rings = {buffer: _Ring(buffer, 0, chip.capacity(buffer)) for buffer in _CUBE_BUFFERS}
        self._ring_bytes = min(ring_bytes(chip), self._l1_bytes)
        self._rings["L1"].end = self._ring_bytes
        self._in_l1: dict[Window, Tile] = {}

    def emit_block(self, block: BasicBlock[MachineOp]) -> None:
        for item in group_handshakes(block):
            if isinstance(item, list):
                self._handshake(item)
            else:
                self.builder.append(item)

    def _handshake(self, calls: Handshake) -> None:
        if calls[0].waits:
            self._prefetch(call for call in calls if call.kind is CallKind.GEMM)
            self.builder.source = calls[0].source
            self._emit("wait_core", OPERANDS_READY)
            # The vector cores may have changed memory.
            self._in_l1 = {x: tile for x, tile in self._in_l1.items() if x.tensor.read_only}
        for call in calls:
            self.builder.source = call.source
            if call.kind is CallKind.GEMM:
                self._gemm(call.gemm)
            if call.signals:
                self._emit("signal_core", "FIX", RESULT_READY)

    def _prefetch(self, calls: Iterable[CubeCall]) -> None:
        """Loads held factors, and read-only ones of one panel, before the vector cores signal."""
        budget = self._ring_bytes // 2
        for call in calls:
            self.builder.source = call.source
            for window in call.operands[1:]:
                self._hold(window)
            for window in self._whole_factors(call.gemm):
                is_in_l1 = window in self._in_l1 or first_column(window) in self._held
                if window.tensor.read_only and not is_in_l1:
                    budget -= _FractalSize.of(window.shape, window.dtype).size
                    if budget < 0:
                        return
                    self._load(window, self._rings["L1"])

    def _tiling(self, gemm: Gemm) -> GemmTiling:
        return GemmTiling.of(GemmShape.of(gemm), self.chip, self._l1_bytes)

    def _whole_factors(self, gemm: Gemm) -> Iterator[Window]:
        tiling = self._tiling(gemm)
        for product in gemm.products:
            if tiling.tile == gemm.result.shape and product.depth <= tiling.panel(product.dtype):
                yield product.left.window
                yield product.right.window

    # The loop nest: rows, then columns, then panels, then steps.

    def _gemm(self, gemm: Gemm) -> None:
        tiling = self._tiling(gemm)
        height, width = tiling.tile
        passing = self._rings["L1"]
        passing.end = tiling.passing_bytes
        kept = _Ring("L1", self._l1_bytes - tiling.kept_bytes, self._l1_bytes)
        rings = [kept if side == tiling.kept else passing for side in (LEFT, RIGHT)]
        in_turn = 2 if tiling.is_double_buffered else 1

        def strip(rows: _Interval) -> None:
            if tiling.kept == LEFT:
                kept.used = 0
            tile = partial(self._result_tile, gemm, tiling, rings, rows)
            self._for_each_piece(tiling.is_looped, gemm.result.columns, width, tile, in_turn)

        unroll = in_turn if width == gemm.result.columns else 1
        self._for_each_piece(tiling.is_looped, gemm.result.rows, height, strip, unroll)
        passing.end = self._ring_bytes
        self._in_l1 = {x: tile for x, tile in self._in_l1.items() if not x.may_overlap(gemm.result)}

    def _for_each_piece(
        self,
        is_looped: bool,
        length: int,
        size: int,
        emit: Callable[[_Interval], None],
        unroll: int,
    ) -> None:
        """Emits each piece of `length`. A loop takes `unroll` at a time, in different buffers."""
        stride = size * unroll
        looped = length // stride * stride if is_looped and length >= 2 * stride else 0
        if looped:
            index = self.builder.integer_variable()

            def iteration() -> None:
                for copy in range(unroll):
                    emit(_Interval(index + copy * size, size))

            self._reset_rings()
            self.builder.append(For(index, 0, looped, stride, self.builder.region(iteration)))
            self._reset_rings()
        for start, rest in spans(length - looped, size):
            emit(_Interval(looped + start, rest))

    def _result_tile(
        self,
        gemm: Gemm,
        tiling: GemmTiling,
        rings: list[_Ring],
        rows: _Interval,
        columns: _Interval,
    ) -> None:
        result = gemm.result
        shape = rows.length, columns.length
        total = self._rings["L0C"].take(shape, "f32" if gemm.products[0].dtype in FLOATS else "i32")

        def multiply(product: Product, is_first: bool, depth: _Interval) -> None:
            self._panel(product.left, rows, depth, rings[LEFT])
            right = self._panel(product.right, depth, columns, rings[RIGHT])
            left = self._panel(product.left, rows, depth, rings[LEFT])  # in case it was displaced
            for at, length in spans(depth.length, tiling.step(product.dtype)):
                a = self._extract("L0A", left, (0, at), (rows.length, length))
                b = self._extract("L0B", right, (at, 0), (length, columns.length))
                self._matmul(total, a, b, accumulates=depth.start if is_first and at == 0 else 1)

        for number, product in enumerate(gemm.products):
            panel = tiling.panel(product.dtype)
            emit = partial(multiply, product, number == 0)
            self._for_each_piece(tiling.is_deep, product.depth, panel, emit, unroll=2)
        if result.tensor.role == "resident":
            self._emit("TMOV", self._resident(result), total)
            return
        part = result.part(rows.start, columns.start, *shape)
        if gemm.scale is None:
            self._emit("TSTORE", part, total)
        else:
            self._emit("TSTORE_SCALED", part, total, gemm.scale)

    def _matmul(self, total: Tile, a: Tile, b: Tile, accumulates: Index) -> None:
        """Sets `total` to the product, or adds the product to it if `accumulates` is not zero."""
        start = Instruction("TMATMUL", (total, a, b), self.builder.source)
        add = replace(start, name="TMATMUL_ACC")
        if isinstance(accumulates, int):
            self.builder.append(add if accumulates else start)
        else:
            self.builder.append(If(accumulates, (add,), (start,)))

    # Buffers

    def _panel(self, factor: Factor, rows: _Interval, columns: _Interval, ring: _Ring) -> _Panel:
        """Has a part of a factor in L1."""
        if factor.window.tensor.role == "resident":
            panel = _Panel(self._resident(factor.window), (rows.start, columns.start))
        elif held := self._hold(factor.window):
            panel = _Panel(held, (rows.start, columns.start))
        else:
            down, across = (columns, rows) if factor.is_transposed else (rows, columns)
            part = factor.window.part(down.start, across.start, down.length, across.length)
            panel = _Panel(self._load(part, ring))
        if not factor.is_transposed:
            return panel
        stored = panel.tile
        seen = replace(stored, rows=stored.columns, columns=stored.rows, transposed=True)
        return _Panel(seen, panel.corner)

    def _resident(self, window: Window) -> Tile:
        """Where a forwarded result lies: above the ring."""
        assert isinstance(window.offset, int)
        address = self._l1_bytes + window.offset * size_of(window.dtype)
        return Tile("L1", address, window.dtype, *window.shape, window.stride)

    def _load(self, window: Window, ring: _Ring) -> Tile:
        if window not in self._in_l1:
            tile = ring.take(window.shape, window.dtype)
            self._in_l1 = {x: old for x, old in self._in_l1.items() if not _overlap(old, tile)}
            self._in_l1[window] = tile
            self._transfer(tile, window)
        return self._in_l1[window]

    def _hold(self, window: Window) -> Tile | None:
        """Has a factor in L1 if it is held there, as the first columns of the tile returned."""
        key = first_column(window)
        if key in self._yet_to_load:
            self._transfer(self._held[key], self._yet_to_load.pop(key))
        return self._held.get(key)

    def _transfer(self, tile: Tile, window: Window) -> None:
        # A single row has no stride, but the field for one must still hold a legal value.
        stride = window.stride if window.rows > 1 else window.columns
        self._emit("TLOAD", tile, replace(window, stride=stride))

    def _extract(self, buffer: str, panel: _Panel, corner: Shape, shape: Shape) -> Tile:
        target = self._rings[buffer].take(shape, panel.tile.dtype)
        if shape == panel.tile.shape:
            self._emit("TEXTRACT", target, panel.tile)
        else:
            row = panel.corner[0] + corner[0]
            column = panel.corner[1] + corner[1]
            self._emit("TEXTRACT", target, panel.tile, row, column)
        return target

    def _reset_rings(self) -> None:
        for ring in self._rings.values():
            ring.used = 0
        self._in_l1 = {}

    def _emit(self, opcode: str, *operands: Tile | Window | Scalar | str) -> None:
        self.builder.append(Instruction(opcode, operands, self.builder.source))
