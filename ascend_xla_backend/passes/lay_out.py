"""Lowers what only moves or makes data: constants, transposes, slices and concatenations.

A slice that starts on a 32-byte boundary is a view, and needs no instruction. Vector instructions
cannot address anything finer, so other slices and joins pass through global memory.
"""

from dataclasses import replace
from itertools import accumulate

from ascend_xla_backend.ir.builder import Builder
from ascend_xla_backend.ir.control import Body, map_segments
from ascend_xla_backend.ir.dtypes import size_of
from ascend_xla_backend.ir.memory import Window, constant_window, temporary
from ascend_xla_backend.ir.tiles import Kernel, Op
from ascend_xla_backend.program.program import BLOCK_BYTES

_FILLED_THROUGH = {"bf16": ("f32",), "i8": ("i32", "f32", "f16")}  # TEXPANDS has neither


def lay_out(kernel: Kernel) -> Kernel:
    return replace(kernel, body=map_segments(kernel.body, _lay_out_segment))


def _lay_out_segment(segment: Body) -> Body:
    builder, replaced = Builder(), dict[Op, Op]()
    stored: dict[Op, Window] = {}

    def build() -> None:
        for item in segment:
            if isinstance(item, Op):
                builder.source = item.source
                operands = tuple(replaced[x] if isinstance(x, Op) else x for x in item.operands)
                replaced[item] = _lower(builder, replace(item, operands=operands), stored)
            else:
                builder.append(item)

    return builder.region(build)


def _lower(builder: Builder, op: Op, stored: dict[Op, Window]) -> Op:
    def aligned(column: int) -> bool:
        return column * size_of(op.dtype) % BLOCK_BYTES == 0

    if op.name == "constant":
        return builder.load(constant_window(op.attribute, op.dtype))
    if op.name == "fill":
        first, *casts = (*_FILLED_THROUGH.get(op.dtype, ()), op.dtype)
        filled = builder.emit("TEXPANDS", op.operands, op.shape, first)
        for dtype in casts:
            filled = builder.emit("TCVT", [filled, "RINT"], op.shape, dtype)
        return filled
    if op.name == "transpose":
        return builder.emit("TTRANS", op.operands, op.shape, op.dtype)
    if op.name == "slice" and not aligned(op.attribute[1]):
        [x] = op.operands
        if x not in stored:
            stored[x] = temporary(x.shape, x.dtype)
            builder.store(stored[x], x)
        row, column = op.attribute
        return builder.load(stored[x].part(row, column, *op.shape))
    if op.name == "concat" and op.attribute == 1:
        starts = list(accumulate((x.shape[1] for x in op.operands[:-1]), initial=0))
        if not all(map(aligned, starts)):
            window = temporary(op.shape, op.dtype)
            for start, x in zip(starts, op.operands, strict=True):
                builder.store(window.part(0, start, *x.shape), x)
            return builder.load(window)
    return builder.copy(op)
