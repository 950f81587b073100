"""A Program as text."""

from collections.abc import Callable, Iterator
from typing import Any

from ascend_xla_backend.ir.control import Body, For, If, Let, While
from ascend_xla_backend.ir.memory import Tensor, Window
from ascend_xla_backend.program.program import Program, Tile


def format_program(program: Program) -> str:
    lines = [f"program {program.name} for {program.chip.name} on {program.groups} groups"]
    lines += (f"operand {_tensor(tensor)}" for tensor in program.operands)
    lines += (f"result {_tensor(tensor)}" for tensor in program.results)
    lines += (
        f"{tensor.name} {tensor.size} bytes" for tensor in (program.constants, program.workspace)
    )
    for name, body in (("cube", program.cube), ("vector", program.vector)):
        lines += ["", f"{name}:", *format_body(body, _instruction)]
    return "\n".join(lines) + "\n"


def format_body(body: Body, describe: Callable[[Any], str], indent: str = "  ") -> Iterator[str]:
    def nested(heading: str, region: Body) -> Iterator[str]:
        yield f"{indent}{heading}:"
        yield from format_body(region, describe, indent + "  ")

    for item in body:
        if isinstance(item, For):
            yield from nested(
                f"for {item.index} from {item.start} to {item.stop} by {item.step}", item.body
            )
        elif isinstance(item, If):
            yield from nested(f"if {item.condition}", item.body)
            yield from nested("else", item.otherwise) if item.otherwise else ()
        elif isinstance(item, While):
            yield from nested("loop", item.head)
            yield from nested(f"while {item.condition}", item.body)
        else:
            text = (
                f"{item.target} = {_instruction(item)}" if isinstance(item, Let) else describe(item)
            )
            yield f"{indent}{text}" + (f"  # {item.source}" if item.source else "")


def format_operand(operand: object) -> str:
    if isinstance(operand, Tile):
        size = f"{operand.rows}x{operand.columns}/{operand.pitch}{'T' * operand.transposed}"
        return f"{operand.buffer}[{operand.address} {operand.dtype} {size}]"
    if isinstance(operand, Window):
        rooms = {"rows": operand.row_room, "columns": operand.column_room}
        limits = "".join(f" {axis}<={room}" for axis, room in rooms.items() if room is not None)
        size = f"{operand.rows}x{operand.columns}/{operand.stride}"
        return f"@{operand.tensor.name}[{operand.offset} {operand.dtype} {size}{limits}]"
    return str(operand)


def _instruction(item: Any) -> str:
    return f"{item.name} {', '.join(map(format_operand, item.operands))}"


def _tensor(tensor: Tensor) -> str:
    return f"{tensor.name} {tensor.dtype}[{','.join(map(str, tensor.shape))}]"
