"""Keeps scratch in the Unified Buffer, for a kernel that asks, in place of the workspace.

It takes the top of the buffer for the whole job, and its loads and stores become vector copies.
Scratch that is too large, that the cube reads or that is indexed at run time stays where it is.
"""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.ir.tiles import Kernel
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.kernel.passes.allocate.unified_buffer import allocate
from ascend_xla_backend.kernel.passes.legalise.layout import ONES
from ascend_xla_backend.program.control import Let, basic_blocks, map_basic_blocks
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction, Tile, natural_pitch

MAX_SHARE = 3 / 8  # of the buffer, which leaves three of the largest pieces room


def allocate_with_pins(kernel: Kernel, chip: Chip) -> Kernel:
    addresses, top = {}, chip.capacity("UB")
    for tensor in _candidates(kernel.body):
        rows, columns = _matrix(tensor)
        size = round_up(rows * natural_pitch(columns, tensor.dtype) * size_of(tensor.dtype), 1024)
        if top - size >= (1 - MAX_SHARE) * chip.capacity("UB"):
            addresses[tensor] = top = top - size
    if not addresses:
        return allocate(kernel, chip)

    def on_core(item: Any) -> Any:
        if not any(isinstance(x, Window) and x.tensor in addresses for x in item.operands):
            return item
        a, b = (
            _tile(x, addresses[x.tensor]) if isinstance(x, Window) else x for x in item.operands
        )
        assert a and b
        if a.pitch == b.pitch:
            return Instruction("TMOV", (a, b), item.source)
        return Instruction("TMULS", (a, b, ONES[a.dtype]), item.source)

    with suppress(AscendError):  # some line may need more than is left
        pinned = allocate(kernel, replace(chip, ub_reserved_kib=chip.ub_kib - top // 1024))
        return replace(pinned, body=map_basic_blocks(pinned.body, lambda x: tuple(map(on_core, x))))
    return allocate(kernel, chip)


def _candidates(body: Body) -> list[Tensor]:
    fits: dict[Tensor, bool] = {}
    for item in (item for segment in basic_blocks(body) for item in segment):
        for x in item.operands:
            if isinstance(x, Window) and x.tensor.is_pinned:
                is_copy = not isinstance(item, Let) and item.name in ("load", "store")
                fits[x.tensor] = fits.get(x.tensor, True) and is_copy and bool(_tile(x, 0))
    return [tensor for tensor in fits if fits[tensor]]


def _matrix(tensor: Tensor) -> tuple[int, int]:
    """Trailing axes of size 1 do not make rows."""
    *leading, columns = [n for n in tensor.shape if n > 1] or [1]
    return prod(leading), columns


def _tile(window: Window, address: int) -> Tile | None:
    """Where a window lies, if vector instructions can address it. Rows are padded to 32 bytes."""
    dtype, width = window.dtype, _matrix(window.tensor)[1]
    if not (isinstance(window.offset, int) and window.is_whole and window.tensor.dtype == dtype):
        return None
    (row, column), pitch = divmod(window.offset, width), natural_pitch(width, dtype)
    step, slant = divmod(window.stride, width) if window.rows > 1 else (0, 0)
    is_aligned = column * size_of(dtype) % BLOCK_BYTES == 0
    if slant or column + window.columns > width or not is_aligned or dtype not in ONES:
        return None
    address += (row * pitch + column) * size_of(dtype)
    return Tile(
        "UB", address, dtype, *window.shape, step * pitch or natural_pitch(window.columns, dtype)
    )
