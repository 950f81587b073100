"""Lowers what only moves or makes data: constants, transposes, slices and concatenations.

A slice that starts on a 32-byte boundary is a view, and needs no instruction. Vector instructions
cannot address anything finer, so other slices and joins pass through global memory. TMOV cannot
change a tile's pitch, so that is done by multiplying by one, in the types that allow it.
"""

from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.fences import map_fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Pto, is_aligned, parts_of
from ascend_xla_backend.program.control import BasicBlock, Body, Let
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Window, constant_window, temporary
from ascend_xla_backend.program.program import BLOCK_BYTES, natural_pitch
from ascend_xla_backend.program.scalars import Scalar

ONES: dict[str, Scalar] = {"f32": 1.0, "f16": 1.0, "i32": 1}  # for the types that TMULS has
CASTS = ("TCVT", "TCVT_UNSIGNED", "TCVT_UNPACK", "TCVT_PACK")  # these take tiles of any pitch
_FILLED_THROUGH = {"bf16": ("f32",), "i8": ("i16", "f16")}  # TEXPANDS has neither type


def lay_out(kernel: TileKernel, chip: Chip) -> TileKernel:
    body = map_fenced_blocks(kernel.body, lambda block: _LayoutBuilder().run(block))
    return replace(kernel, body=body)


def pitch_of(x: Op) -> int:
    """The elements from one of a tile's rows to the next, in the Unified Buffer."""
    if x.kind is Kind.SLICE and x.shape[0] > 1:
        return pitch_of(x.input)
    if x.kind is Kind.BITCAST:
        return pitch_of(x.input) * size_of(x.input.dtype) // size_of(x.dtype)
    chosen = x.pto.pitch if x.kind is Kind.PTO else None
    return chosen or natural_pitch(x.shape[1], x.dtype)


class _LayoutBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._stored: dict[Op, Window] = {}

    def run(self, block: BasicBlock[Op]) -> Body[Op]:
        replaced: dict[Op, Op] = {}

        def build() -> None:
            for statement in block:
                if isinstance(statement, Let):
                    self.append(statement)
                    continue
                self.source = statement.source
                operands = (replaced[x] if isinstance(x, Op) else x for x in statement.operands)
                replaced[statement] = self._lower(statement.with_operands(operands))

        return self.region(build)

    def _lower(self, op: Op) -> Op:
        if op.kind is Kind.CONSTANT:
            return self.load(constant_window(op.elements, op.dtype))
        if op.kind is Kind.FILL:
            return self._fill(op)
        if op.kind is Kind.TRANSPOSE:
            return self.instruction(Pto("TTRANS"), op.values, op.shape, op.dtype)
        if op.kind is Kind.SLICE and not is_aligned(op.corner[1], op.dtype):
            return self.load(self._in_memory(op.input).part(*op.corner, *op.shape))
        if op.kind is Kind.CONCAT and op.axis == 1:
            return self._join_columns(op)
        if op.opcode == "TCMPS":
            # Huawei's simulator gives a mask as many bytes in a row as its source has elements.
            pitch = round_up(op.tiles[0].shape[1], BLOCK_BYTES)
            operands = [self._with_pitch(op.tiles[0], pitch), op.values[1]]
            return self.instruction(replace(op.pto, pitch=pitch), operands, op.shape, op.dtype)
        if op.kind in (Kind.CONCAT, Kind.RESHAPE, Kind.PTO) and op.opcode not in CASTS:
            operands = [self._with_pitch(x) if isinstance(x, Op) else x for x in op.values]
            return self.copy(op, operands)
        return self.copy(op)

    def _fill(self, op: Op) -> Op:
        first, *casts = (*_FILLED_THROUGH.get(op.dtype, ()), op.dtype)
        filled = self.instruction(Pto("TEXPANDS"), op.values, op.shape, first)
        for dtype in casts:
            filled = self.instruction(Pto("TCVT", "RINT"), [filled], op.shape, dtype)
        return filled

    def _join_columns(self, op: Op) -> Op:
        can_copy = op.dtype in ONES or op.shape[0] == 1
        if can_copy and all(is_aligned(column, op.dtype) for (_, column), _ in parts_of(op)):
            return self.copy(op)
        window = temporary(op.shape, op.dtype)
        for corner, part in parts_of(op):
            self.store(window.part(*corner, *part.shape), part)
        return self.load(window)

    def _with_pitch(self, x: Op, pitch: int | None = None) -> Op:
        """`x`, or a copy if its pitch differs. PTO wants one type for an instruction's tiles."""
        pitch = pitch or natural_pitch(x.shape[1], x.dtype)
        if x.dtype == "u8" or pitch_of(x) == pitch:
            return x
        if x.dtype in ONES:
            return self.instruction(Pto("TMULS", pitch=pitch), [x, ONES[x.dtype]], x.shape, x.dtype)
        return self.load(self._in_memory(x))

    def _in_memory(self, x: Op) -> Window:
        if x not in self._stored:
            self._stored[x] = temporary(x.shape, x.dtype)
            self.store(self._stored[x], x)
        return self._stored[x]
