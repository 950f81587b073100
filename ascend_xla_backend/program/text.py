"""Formats a Program as text."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.control import Body, For, If, Let, M, While
from ascend_xla_backend.program.memory import Tensor, Tile, Window

if TYPE_CHECKING:
    from ascend_xla_backend.program.program import Instruction, Program

FORMAT_VERSION = 2  # it adds instructions, types, margins and the arithmetic to format 1
DATA_LINE_BYTES = 72


def format_program(program: Program) -> str:
    """Returns the text that `parse` reads back."""
    data = program.constants.data
    assert data is not None
    lines = [
        f"format {program.text_format}",
        f"program {program.name}",
        format_chip(program.chip),
        f"groups {program.groups}",
        *(f"operand {_tensor(tensor)}{_values(tensor)}" for tensor in program.operands),
        *(f"result {_tensor(tensor)}" for tensor in program.results),
        f"workspace {program.workspace.size}",
    ]
    for name, body in program.streams.items():
        lines += ["", f"{name}:", *format_body(body, format_instruction)]
    if program.arithmetic:
        lines += ["", "arithmetic:", *format_body(program.arithmetic, format_instruction)]
    lines += ["", f"constants {data.size}:", *format_bytes(data)]
    return "\n".join([*lines, "end", ""])


def format_chip(chip: Chip) -> str:
    changes = "".join(f" {key}={value}" for key, value in chip.changes().items())
    return f"chip {chip.name}" + (
        f" extends {chip.base}{changes}" if chip.name != chip.base else ""
    )


def format_bytes(data: np.ndarray) -> Iterator[str]:
    """Yields rows of bytes, each after its offset. Rows of zeros are left out."""
    for start in range(0, data.size, DATA_LINE_BYTES):
        if (row := data[start : start + DATA_LINE_BYTES]).any():
            yield f"  {start} {b64encode(row.tobytes()).decode()}"


def format_body(body: Body[M], describe: Callable[[M], str], indent: str = "  ") -> Iterator[str]:
    """Yields a body's lines. `describe` gives the text of a leaf."""

    def nested(heading: str, region: Body[M]) -> Iterator[str]:
        yield f"{indent}{heading}:"
        yield from format_body(region, describe, indent + "  ")

    for item in body:
        if isinstance(item, For):
            yield from nested(
                f"for {item.index} from {item.start} to {item.stop} by {item.step}", item.body
            )
        elif isinstance(item, If):
            yield from nested(f"if {item.condition}", item.body)
            if item.otherwise:
                yield from nested("else", item.otherwise)
        elif isinstance(item, While):
            yield from nested("loop", item.head)
            yield from nested(f"while {item.condition}", item.body)
        else:
            text = (
                f"{item.target} = {format_instruction(item)}"
                if isinstance(item, Let)
                else describe(item)
            )
            yield f"{indent}{text}" + (
                f"  # {item.source}" if item.source and not item.source.is_program_text else ""
            )


def format_operand(operand: object) -> str:
    """Spells a tile, a window, a scalar or a word."""
    if isinstance(operand, Tile):
        size = f"{operand.rows}x{operand.columns}/{operand.pitch}{'T' * operand.transposed}"
        return f"{operand.buffer}[{operand.address} {operand.dtype} {size}]"
    if isinstance(operand, Window):
        extents = {"rows": operand.valid_rows, "columns": operand.valid_columns}
        limits = "".join(
            f" {axis}<={valid}" for axis, valid in extents.items() if valid is not None
        )
        limits += "".join(f" margin={margin}" for margin in operand.margins)
        size = f"{operand.rows}x{operand.columns}/{operand.stride}"
        return f"@{operand.tensor.name}[{operand.offset} {operand.dtype} {size}{limits}]"
    return str(operand)


def format_instruction(item: Let | Instruction) -> str:
    return f"{item.name} {', '.join(map(format_operand, item.operands))}"


def _values(tensor: Tensor) -> str:
    if tensor.data is None or not tensor.size:
        return ""
    return f" = {','.join(map(str, tensor.data.flat))}"


def _tensor(tensor: Tensor) -> str:
    return f"{tensor.name} {tensor.dtype}[{','.join(map(str, tensor.shape))}]"
