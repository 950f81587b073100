"""Lowers what only moves or makes data: constants, transposes, slices and concatenations.

A slice that starts on a 32-byte boundary is a view, and needs no instruction. Vector instructions
cannot address anything finer, so other slices and joins pass through global memory. TMOV cannot
change a tile's pitch, so that is done by multiplying by one, in the types that allow it.
"""

from dataclasses import replace
from itertools import accumulate

from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.tiles import Kernel, Op
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.program.control import map_basic_blocks
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Window, constant_window, temporary
from ascend_xla_backend.program.program import BLOCK_BYTES, natural_pitch

ONES = {"f32": 1.0, "f16": 1.0, "i32": 1}
_FILLED_THROUGH = {"bf16": ("f32",), "i8": ("i32", "f32", "f16")}  # TEXPANDS has neither


def lay_out(kernel: Kernel) -> Kernel:
    return replace(
        kernel, body=map_basic_blocks(kernel.body, lambda segment: _Layout().run(segment))
    )


def pitch_of(x: Op) -> int:
    if x.name == "slice" and x.shape[0] > 1:
        return pitch_of(x.operands[0])
    is_chosen = x.name in ("TMULS", "TCMPS") and x.attribute
    return x.attribute if is_chosen else natural_pitch(x.shape[1], x.dtype)


def _is_aligned(column: int, dtype: str) -> bool:
    return column * size_of(dtype) % BLOCK_BYTES == 0


class _Layout(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._stored: dict[Op, Window] = {}

    def run(self, segment: Body) -> Body:
        replaced: dict[Op, Op] = {}

        def build() -> None:
            for item in segment:
                if isinstance(item, Op):
                    self.source = item.source
                    operands = tuple(replaced[x] if isinstance(x, Op) else x for x in item.operands)
                    replaced[item] = self._lower(replace(item, operands=operands))
                else:
                    self.append(item)

        return self.region(build)

    def _lower(self, op: Op) -> Op:
        if op.name == "constant":
            return self.load(constant_window(op.attribute, op.dtype))
        if op.name == "fill":
            first, *casts = (*_FILLED_THROUGH.get(op.dtype, ()), op.dtype)
            filled = self.emit("TEXPANDS", op.operands, op.shape, first)
            for dtype in casts:
                filled = self.emit("TCVT", [filled, "RINT"], op.shape, dtype)
            return filled
        if op.name == "transpose":
            return self.emit("TTRANS", op.operands, op.shape, op.dtype)
        if op.name == "slice" and not _is_aligned(op.attribute[1], op.dtype):
            row, column = op.attribute
            return self.load(self._in_memory(op.operands[0]).part(row, column, *op.shape))
        if op.name == "concat" and op.attribute == 1:
            return self._join_columns(op)
        if op.name == "TCMPS":
            # Huawei's simulator gives a mask as many bytes in a row as its source has elements.
            pitch = round_up(op.operands[0].shape[1], BLOCK_BYTES)
            operands = self._with_pitch(op.operands[0], pitch), *op.operands[1:]
            return self.emit(op.name, operands, op.shape, op.dtype, pitch)
        if op.name in ("concat", "reshape") or (op.name.startswith("T") and op.name != "TCVT"):
            return self.copy(
                op, [self._with_pitch(x) if isinstance(x, Op) else x for x in op.operands]
            )
        return self.copy(op)

    def _join_columns(self, op: Op) -> Op:
        starts = list(accumulate((x.shape[1] for x in op.operands[:-1]), initial=0))
        can_copy = op.dtype in ONES or op.shape[0] == 1
        if can_copy and all(_is_aligned(start, op.dtype) for start in starts):
            return self.copy(op)
        window = temporary(op.shape, op.dtype)
        for start, x in zip(starts, op.operands, strict=True):
            self.store(window.part(0, start, *x.shape), x)
        return self.load(window)

    def _with_pitch(self, x: Op, pitch: int | None = None) -> Op:
        """PTO wants one tile type for an instruction's operands, so a narrow view is copied."""
        if x.dtype == "u8" or pitch_of(x) == (pitch := pitch or natural_pitch(x.shape[1], x.dtype)):
            return x
        if x.dtype in ONES:
            return self.emit("TMULS", [x, ONES[x.dtype]], x.shape, x.dtype, pitch)
        return self.load(self._in_memory(x))

    def _in_memory(self, x: Op) -> Window:
        if x not in self._stored:
            self._stored[x] = temporary(x.shape, x.dtype)
            self.store(self._stored[x], x)
        return self._stored[x]
