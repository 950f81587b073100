"""Keeps a gemm's result in the cube's L1, if only later gemms read it.

The path from L0C to L1 narrows to 16 bits, so float32 results still go through global memory.
"""

from collections import defaultdict
from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.tiles import Kernel, Op
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.kernel.passes.schedule.gemm_tiling import Tiling, resident_bytes
from ascend_xla_backend.program.control import basic_blocks, map_basic_blocks
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import LANE, fractal_side

_L1 = Tensor("L1", "resident", "u8", ())


def chain(kernel: Kernel, chip: Chip) -> Kernel:
    uses: dict[Tensor, list[tuple[Op, Window]]] = defaultdict(list)
    for op in (item for segment in basic_blocks(kernel.body) for item in segment):
        for x in op.operands:
            if isinstance(x, Window) and x.tensor.role == "temporary":
                uses[x.tensor].append((op, x))
    return replace(kernel, body=map_basic_blocks(kernel.body, lambda s: _chain(s, uses, chip)))


def _chain(segment: Body, uses: dict[Tensor, list[tuple[Op, Window]]], chip: Chip) -> Body:
    times = {op: time for time, op in enumerate(segment) if op.name == "gemm"}
    tilings = {op: Tiling.of(op, chip) for op in times}
    room, cursor = resident_bytes(chip) // 2, 0
    alive: list[tuple[int, int, int]] = []  # first byte, end and last reader
    moved: dict[Tensor, Window] = {}
    for gemm, time in times.items():
        result, users = gemm.operands[0], uses.get(gemm.operands[0].tensor)
        if not (users and size_of(result.dtype) == 2 and tilings[gemm].tile == result.shape):
            continue
        if any(op not in times or tilings[op].is_looped or x != result for op, x in users):
            continue
        rows, pitch = (round_up(size, fractal_side(result.dtype)) for size in result.shape)
        size = rows * pitch * 2
        alive = [span for span in alive if span[2] >= time]
        for start in (cursor, 0, *(end for _, end, _ in alive)):
            end = start + size
            if end <= room and not any(low < end and start < high for low, high, _ in alive):
                offset = (LANE * (room // 2)) + start // 2
                moved[result.tensor] = replace(result, tensor=_L1, offset=offset, stride=pitch)
                alive.append((start, end, times[users[-1][0]]))
                cursor = end
                break
    return tuple(
        replace(op, operands=tuple(moved.get(x.tensor, x) for x in op.operands))
        if op in times
        else op
        for op in segment
    )
