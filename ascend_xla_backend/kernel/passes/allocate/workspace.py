"""Packs scratch arrays into one workspace, and constant tiles into one table.

Each vector core has its own half of its group's workspace. Temporaries are placed round a ring,
since reusing bytes at once would make one step wait for another.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.fences import fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import MachineKernel, PackedArrays
from ascend_xla_backend.kernel.ir.machine import MachineOp, map_operands
from ascend_xla_backend.program.control import Body, Let, map_basic_blocks
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import LANE
from ascend_xla_backend.program.scalars import Index

ALIGNMENT = 512  # global memory moves fastest from such a boundary
RING_BYTES = 2**19  # small enough that every core's ring stays in the L2 cache


class _Position(NamedTuple):
    """A statement's place in the kernel."""

    block: int
    statement: int


class _LiveRange(NamedTuple):
    first: _Position
    last: _Position


def pack(kernel: MachineKernel, chip: Chip) -> MachineKernel:
    live_ranges = _live_ranges(kernel.body)
    table, constant_offsets = _pack_constants([x for x in live_ranges if x.role == "constant"])
    scratch = {x: live for x, live in live_ranges.items() if x.role in ("workspace", "temporary")}
    lane_bytes, scratch_offsets = _pack_scratch(scratch)
    constants = Tensor("constants", "constant", "u8", table.shape, table)
    workspace = Tensor("workspace", "workspace", "u8", (2 * lane_bytes,))

    def moved(lane: Index, window: Window) -> Window:
        element = size_of(window.dtype)
        if window.tensor in constant_offsets:
            offset = window.offset + constant_offsets[window.tensor] // element
            return replace(window, tensor=constants, offset=offset)
        if window.tensor in scratch_offsets:
            start = lane * (lane_bytes // element) + scratch_offsets[window.tensor] // element
            return replace(window, tensor=workspace, offset=window.offset + start)
        return window

    def move(statement: Let | MachineOp) -> Let | MachineOp:
        lane = 0 if isinstance(statement, Let) else LANE  # a broadcast scalar has only one copy
        return map_operands(statement, partial(moved, lane))

    body = map_basic_blocks(kernel.body, lambda block: tuple(map(move, block)))
    return replace(kernel, body=body, packed=PackedArrays(constants, workspace))


def _live_ranges(body: Body[MachineOp]) -> dict[Tensor, _LiveRange]:
    """Each array's first and last use, in order of first use."""
    ranges: dict[Tensor, _LiveRange] = {}
    for number, block in enumerate(fenced_blocks(body)):
        for time, statement in enumerate(block):
            for x in statement.operands:
                if isinstance(x, Window):
                    here = _Position(number, time)
                    first = ranges[x.tensor].first if x.tensor in ranges else here
                    ranges[x.tensor] = _LiveRange(first, here)
    return ranges


def _pack_constants(tensors: Iterable[Tensor]) -> tuple[np.ndarray, dict[Tensor, int]]:
    """The table's bytes, and each constant's offset in it. Equal constants share their bytes."""
    table = bytearray()
    offsets: dict[Tensor, int] = {}
    seen: dict[bytes, int] = {}
    for tensor in tensors:
        assert tensor.data is not None
        data = tensor.data.tobytes()
        if data not in seen:
            seen[data] = len(table)
            table += data.ljust(round_up(len(data), ALIGNMENT), b"\0")
        offsets[tensor] = seen[data]
    return np.frombuffer(bytes(table), np.uint8), offsets


def _pack_scratch(ranges: Mapping[Tensor, _LiveRange]) -> tuple[int, dict[Tensor, int]]:
    """The bytes that one vector core needs, and each array's offset in them.

    Temporaries that live within one basic block share the ring. The rest lie below it.
    """
    offsets: dict[Tensor, int] = {}
    brief = []
    ring_start = 0
    for tensor, (first, last) in ranges.items():
        if tensor.role == "temporary" and first.block == last.block:
            brief.append(tensor)
        else:
            offsets[tensor] = ring_start
            ring_start += round_up(tensor.size, ALIGNMENT)

    size = cursor = ring_start
    block = 0
    live: list[Tensor] = []
    for tensor in brief:
        born = ranges[tensor].first
        live = [other for other in live if ranges[other].last >= born]
        is_new_block = not live and born.block != block
        wraps = cursor + tensor.size > ring_start + RING_BYTES
        start = ring_start if is_new_block or wraps else cursor
        for other in sorted(live, key=offsets.__getitem__):
            if start + tensor.size > offsets[other]:
                start = max(start, round_up(offsets[other] + other.size, ALIGNMENT))
        offsets[tensor] = start
        block = born.block
        live.append(tensor)
        cursor = round_up(start + tensor.size, ALIGNMENT)
        size = max(size, cursor)
    return size, offsets
