"""L1 forwarding: keeps a gemm's result in the cube's L1, if only later gemms read it.

The path from L0C to L1 narrows to 16 bits, so float32 results still go through global memory.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.fences import map_fenced_blocks
from ascend_xla_backend.kernel.ir.gemm import Gemm
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, operations
from ascend_xla_backend.kernel.passes.schedule.gemm_tiling import (
    GemmShape,
    GemmTiling,
    resident_bytes,
    ring_bytes,
)
from ascend_xla_backend.program.control import BasicBlock, Body
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import LANE, fractal_side

_L1 = Tensor("L1", "resident", "u8", ())
_ELEMENT_BYTES = 2


class _Use(NamedTuple):
    op: Op
    window: Window


class _Residency(NamedTuple):
    """The bytes of L1 that a result holds, until its last reader."""

    start: int
    end: int
    last_read: int


def forward_through_l1(kernel: TileKernel, chip: Chip) -> TileKernel:
    uses: dict[Tensor, list[_Use]] = defaultdict(list)
    for op in operations(kernel.body):
        for window in op.windows:
            if window.tensor.role == "temporary":
                uses[window.tensor].append(_Use(op, window))
    body = map_fenced_blocks(kernel.body, lambda block: _forward(block, uses, chip))
    return replace(kernel, body=body)


def _forward(block: BasicBlock[Op], uses: Mapping[Tensor, list[_Use]], chip: Chip) -> Body[Op]:
    times = {op: time for time, op in enumerate(operations(block, Kind.GEMM))}
    shapes = {op: GemmShape.of(Gemm.of(op.windows, op.transposed)) for op in times}
    tilings = {op: GemmTiling.of(shape, chip, ring_bytes(chip)) for op, shape in shapes.items()}
    capacity = resident_bytes(chip) // 2  # for each vector core's results
    cursor = 0
    live: list[_Residency] = []
    moved: dict[Tensor, Window] = {}
    for gemm, time in times.items():
        result = gemm.window
        users = uses.get(result.tensor)
        if not users or not _can_forward(gemm, users, tilings):
            continue
        rows, pitch = (round_up(size, fractal_side(result.dtype)) for size in result.shape)
        size = rows * pitch * _ELEMENT_BYTES
        live = [other for other in live if other.last_read >= time]
        start = _first_fit(size, cursor, live, capacity)
        if start is not None:
            offset = LANE * (capacity // _ELEMENT_BYTES) + start // _ELEMENT_BYTES
            moved[result.tensor] = replace(result, tensor=_L1, offset=offset, stride=pitch)
            cursor = start + size
            live.append(_Residency(start, cursor, times[users[-1].op]))

    def redirected(op: Op) -> Op:
        return op.with_operands(moved.get(window.tensor, window) for window in op.windows)

    return tuple(redirected(x) if isinstance(x, Op) and x in times else x for x in block)


def _can_forward(gemm: Op, users: list[_Use], tilings: Mapping[Op, GemmTiling]) -> bool:
    """Whether the result is one 16-bit tile, and only this block's unrolled gemms use it, whole."""
    result = gemm.window
    if gemm.scale is not None:  # the table has no such move to L1
        return False
    if size_of(result.dtype) != _ELEMENT_BYTES or tilings[gemm].tile != result.shape:
        return False
    return all(
        op in tilings and not tilings[op].is_looped and window == result for op, window in users
    )


def _first_fit(size: int, cursor: int, live: list[_Residency], capacity: int) -> int | None:
    for start in (cursor, 0, *(other.end for other in live)):
        end = start + size
        if end <= capacity and not any(x.start < end and start < x.end for x in live):
            return start
    return None
