"""Packs scratch arrays into one workspace, and constant tiles into one table.

Each vector core has its own half of its group's workspace. Temporaries take turns round a ring,
since reusing bytes at once would make one step wait for another.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ascend_xla_backend.kernel.ir.tiles import Kernel
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.program.control import Let, basic_blocks, map_basic_blocks
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import LANE
from ascend_xla_backend.program.scalars import Index

ALIGNMENT = 512  # global memory moves fastest from such a boundary
RING_BYTES = 2**19  # small enough that every core's ring stays in the L2 cache


def pack(kernel: Kernel) -> tuple[Kernel, Tensor, Tensor]:
    """The kernel, its constants and its workspace."""
    table, offsets = _pack_constants(kernel.body)
    constants = Tensor("constants", "constant", "u8", table.shape, table)
    size, scratch_offsets = _pack_workspace(kernel.body)
    workspace = Tensor("workspace", "workspace", "u8", (2 * size,))

    def moved(x: Any, lane: Index) -> Any:
        if not isinstance(x, Window) or x.tensor.role in ("input", "output", "resident"):
            return x
        element = size_of(x.dtype)
        if x.tensor in offsets:
            return replace(x, tensor=constants, offset=x.offset + offsets[x.tensor] // element)
        start = lane * (size // element) + scratch_offsets[x.tensor] // element
        return replace(x, tensor=workspace, offset=x.offset + start)

    def move(item: Any) -> Any:
        lane = 0 if isinstance(item, Let) else LANE  # every core reads a shared scalar's one copy
        return replace(item, operands=tuple(moved(x, lane) for x in item.operands))

    def move_segment(segment: Body) -> Body:
        return tuple(map(move, segment))

    return replace(kernel, body=map_basic_blocks(kernel.body, move_segment)), constants, workspace


def _uses(segment: Body, *roles: str) -> Iterator[tuple[int, Tensor]]:
    for time, item in enumerate(segment):
        for x in item.operands:
            if isinstance(x, Window) and x.tensor.role in roles:
                yield time, x.tensor


def _pack_constants(body: Body) -> tuple[np.ndarray, dict[Tensor, int]]:
    table, offsets, seen = bytearray(), {}, dict[bytes, int]()
    for segment in basic_blocks(body):
        for _, tensor in _uses(segment, "constant"):
            assert tensor.data is not None
            data = tensor.data.tobytes()
            if data not in seen:
                seen[data] = len(table)
                table += data.ljust(round_up(len(data), ALIGNMENT), b"\0")
            offsets[tensor] = seen[data]
    return np.frombuffer(bytes(table), np.uint8), offsets


def _pack_workspace(body: Body) -> tuple[int, dict[Tensor, int]]:
    lives: dict[Tensor, list[tuple[int, int]]] = {}
    for number, segment in enumerate(basic_blocks(body)):
        for time, tensor in _uses(segment, "workspace", "temporary"):
            lives.setdefault(tensor, []).append((number, time))
    brief = {t for t, life in lives.items() if t.role == "temporary" and life[0][0] == life[-1][0]}

    offsets, floor = {}, 0
    for tensor in lives:
        if tensor not in brief:
            offsets[tensor] = floor
            floor += round_up(tensor.size, ALIGNMENT)
    size, cursor, current, alive = floor, floor, 0, list[Tensor]()
    for tensor in (tensor for tensor in lives if tensor in brief):
        alive = sorted(
            (t for t in alive if lives[t][-1] >= lives[tensor][0]), key=offsets.__getitem__
        )
        is_new = not alive and lives[tensor][0][0] != current
        start = floor if is_new or cursor + tensor.size > floor + RING_BYTES else cursor
        for other in alive:
            if start + tensor.size > offsets[other]:
                start = max(start, round_up(offsets[other] + other.size, ALIGNMENT))
        offsets[tensor], current = start, lives[tensor][0][0]
        alive.append(tensor)
        cursor = round_up(start + tensor.size, ALIGNMENT)
        size = max(size, cursor)
    return size, offsets
