"""Keeps scratch in the Unified Buffer, for a kernel that asks, in place of the workspace.

It takes the top of the buffer for the whole job, and its loads and stores become vector copies.
Scratch that is too large, that the cube reads or that is indexed at run time stays where it is.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import MachineKernel, TileKernel
from ascend_xla_backend.kernel.ir.machine import MachineOp
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Shape, is_aligned
from ascend_xla_backend.kernel.passes.allocate.unified_buffer import (
    BufferOverflow,
    allocate,
    copy_instruction,
)
from ascend_xla_backend.kernel.passes.legalise.layout import ONES
from ascend_xla_backend.program.control import BasicBlock, Body, map_basic_blocks, operands_of, walk
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Tensor, Tile, Window
from ascend_xla_backend.program.program import Instruction, natural_pitch

MAX_SHARE = 3 / 8  # of the buffer, which leaves space for three of the largest pieces


def allocate_with_pins(kernel: TileKernel, chip: Chip) -> MachineKernel:
    capacity = chip.capacity("UB")
    top = capacity
    addresses: dict[Tensor, int] = {}
    for tensor in _candidates(kernel.body):
        rows, columns = _as_matrix(tensor)
        size = round_up(rows * natural_pitch(columns, tensor.dtype) * size_of(tensor.dtype), 1024)
        if top - size >= (1 - MAX_SHARE) * capacity:
            top -= size
            addresses[tensor] = top
    if not addresses:
        return allocate(kernel, chip, capacity)
    try:
        allocated = allocate(kernel, chip, top)
    except BufferOverflow:  # some line needs more than the pins leave
        return allocate(kernel, chip, capacity)

    def pin(block: BasicBlock[MachineOp]) -> Body[MachineOp]:
        return tuple(_as_copy(x, addresses) if isinstance(x, Instruction) else x for x in block)

    return replace(allocated, body=map_basic_blocks(allocated.body, pin))


def _as_copy(instruction: Instruction, addresses: Mapping[Tensor, int]) -> Instruction:
    """A transfer to or from pinned scratch as a vector copy. Anything else is left alone."""
    operands = instruction.operands
    if not any(isinstance(x, Window) and x.tensor in addresses for x in operands):
        return instruction
    target, origin = (
        _tile(x, addresses[x.tensor]) if isinstance(x, Window) else x for x in operands
    )
    assert isinstance(target, Tile) and isinstance(origin, Tile)
    return copy_instruction(target, origin, instruction.source)


def _candidates(body: Body[Op]) -> list[Tensor]:
    """The scratch that asks to be pinned, and that only addressable loads and stores touch."""
    can_pin: dict[Tensor, bool] = {}
    for statement in walk(body):
        is_transfer = isinstance(statement, Op) and statement.kind in (Kind.LOAD, Kind.STORE)
        for x in operands_of(statement):
            if isinstance(x, Window) and x.tensor.is_pinned:
                is_addressable = is_transfer and _tile(x, 0) is not None
                can_pin[x.tensor] = can_pin.get(x.tensor, True) and is_addressable
    return [tensor for tensor in can_pin if can_pin[tensor]]


def _as_matrix(tensor: Tensor) -> Shape:
    """An array's rows and columns. Trailing axes of size 1 do not make rows."""
    *leading, columns = [size for size in tensor.shape if size > 1] or [1]
    return prod(leading), columns


def _tile(window: Window, address: int) -> Tile | None:
    """Where a window lies, if vector instructions can address it. Rows are padded to 32 bytes."""
    dtype = window.dtype
    if not (isinstance(window.offset, int) and window.is_whole and window.tensor.dtype == dtype):
        return None
    _, width = _as_matrix(window.tensor)
    row, column = divmod(window.offset, width)
    row_step, skew = divmod(window.stride, width) if window.rows > 1 else (0, 0)
    is_rectangle = not skew and column + window.columns <= width
    if not (is_rectangle and is_aligned(column, dtype) and dtype in ONES):
        return None
    array_pitch = natural_pitch(width, dtype)
    address += (row * array_pitch + column) * size_of(dtype)
    pitch = row_step * array_pitch or natural_pitch(window.columns, dtype)
    return Tile("UB", address, dtype, *window.shape, pitch)
