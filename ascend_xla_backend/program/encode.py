"""A Program as the words that the native decoder reads (native/program.cc).

Control flow becomes jumps, and variables, memories and strings become numbers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ascend_xla_backend.program.control import Body, For, If, Let, While
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.instructions import pipe_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import BUFFERS, GROUP, LANE, Instruction, Program, Tile
from ascend_xla_backend.program.scalars import FloatVariable, Index, name_of, variable

_TEST = variable("loop test")


def encode(program: Program) -> tuple[np.ndarray, str]:
    """The words, and the strings that they refer to.

    The call's arrays are the constants, the operands and the results, in that order.
    """
    return _Encoder(program).encode()


def flatten(body: Body) -> list[Let | Instruction]:
    """A stream's statements, as the native code numbers them."""
    code: list[Any] = []
    _flatten(body, code)
    return code


def arrays_of(program: Program) -> list[Tensor]:
    """The memories that follow the on-core buffers, in the order of their numbers."""
    return [program.workspace, program.constants, *program.operands, *program.results]


def _flatten(body: Body, code: list[Any]) -> None:
    def jump_unless(condition: Index, region: Body, back_to: int | None = None) -> None:
        """Skips `region` unless `condition` holds."""
        position = len(code)
        code.append(None)
        _flatten(region, code)
        if back_to is not None:
            code.append(Instruction("jump", (back_to,)))
        code[position] = Instruction("jump_unless", (len(code), condition))

    for item in body:
        if isinstance(item, For):
            code.append(Let(item.index, "copy", (item.start,)))
            code.append(Let(_TEST, "lt", (item.index, item.stop)))
            advance = Let(item.index, "copy", (item.index + item.step,))
            jump_unless(_TEST, (*item.body, advance), back_to=len(code) - 1)
        elif isinstance(item, While):
            start = len(code)
            _flatten(item.head, code)
            jump_unless(item.condition, item.body, back_to=start)
        elif isinstance(item, If):
            jump_unless(item.condition, item.body, back_to=0)
            leave = len(code) - 1
            _flatten(item.otherwise, code)
            code[leave] = Instruction("jump", (len(code),))
        else:
            code.append(item)


class _Encoder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.strings: dict[str, int] = {}
        self.variables = {name_of(GROUP): 0, name_of(LANE): 1}
        self.tensors = arrays_of(program)
        self.memories = {x: number for number, x in enumerate([*BUFFERS, *self.tensors])}

    def encode(self) -> tuple[np.ndarray, str]:
        program, streams = self.program, []
        for body in (program.cube, program.vector):
            code = flatten(body)
            streams += [len(code), *(word for item in code for word in self.statement(item))]
        sizes = [(name, program.chip.capacity(name)) for name in BUFFERS]
        sizes += [(tensor.name, tensor.size) for tensor in self.tensors]
        words = [
            self.string(f"{program.name} on the {program.chip.name}"),
            *(program.groups, len(self.variables), program.chip.core_flag_depth, len(sizes)),
            *(word for name, size in sizes for word in (self.string(name), size)),
            *streams,
        ]
        return np.array(words, np.int64), "".join(f"{text}\n" for text in self.strings)

    def string(self, text: str) -> int:
        return self.strings.setdefault(text.replace("\n", " "), len(self.strings))

    def variable(self, name: str) -> int:
        return self.variables.setdefault(name, len(self.variables))

    def statement(self, item: Let | Instruction) -> Iterator[int]:
        operands: list[Any] = (
            [item.target, *item.operands] if isinstance(item, Let) else list(item.operands)
        )
        on_scalar_unit = isinstance(item, Let) or item.name.startswith("jump")
        pipe = "S" if on_scalar_unit else pipe_of(item)  # type: ignore[arg-type]
        yield from map(self.string, (item.name, pipe, str(item.source or "")))
        yield len(operands)
        if isinstance(item, Let) or item.name == "GETVALUE":
            yield from (self.string("target"), self.variable(name_of(operands.pop(0))), 0)
        for operand in operands:
            yield from self.operand(operand)

    def operand(self, x: Any) -> list[int]:
        if isinstance(x, str):
            return [self.string("word"), self.string(x)]
        if isinstance(x, Tile):
            return self.memory(x, x.buffer, x.address, x.pitch, x.transposed, None, None)
        if isinstance(x, Window):
            address = x.offset * size_of(x.dtype)
            return self.memory(x, x.tensor, address, x.stride, False, x.valid_rows, x.valid_columns)
        if isinstance(x, float):
            x = int(np.float32(x).view(np.int32))
        return [
            self.string("scalar"),
            *self.sum(variable(x.name) if isinstance(x, FloatVariable) else x),
        ]

    def memory(
        self,
        x: Tile | Window,
        memory: Any,
        address: Index,
        pitch: int,
        transposed: bool,
        *rooms: Any,
    ) -> list[int]:
        limits = (size if room is None else room for size, room in zip(x.shape, rooms, strict=True))
        return [
            *(
                self.string("memory"),
                *self.sum(address),
                self.memories[memory],
                self.string(x.dtype),
            ),
            *(transposed, x.rows, x.columns, pitch),
            *(word for limit in limits for word in self.sum(limit)),
        ]

    def sum(self, x: Index) -> list[int]:
        if isinstance(x, int):
            return [x, 0]
        terms = ((self.variable(name), _wrap(factor)) for name, factor in x.terms)
        return [_wrap(x.constant), len(x.terms), *(word for term in terms for word in term)]


def _wrap(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
