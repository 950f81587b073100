"""Encodes a Program as the words that the native decoder reads (native/program.cc).

Control flow becomes jumps, and variables, memories and strings become numbers.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ascend_xla_backend.program.control import Body, For, If, Let, While
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.instructions import finishes_late, is_atomic, pipe_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import (
    BUFFERS,
    GROUP,
    LANE,
    Instruction,
    Operand,
    Program,
    Tile,
    variable_set,
)
from ascend_xla_backend.program.scalars import FloatVariable, Index, name_of, variable

JUMPS = ("jump", "jump_unless")  # what control flow becomes

_TEST = variable("loop test")
_FAR_PITCH = 2**40  # it puts a second row beyond every array, and any row within 64 bits


def encode(program: Program) -> tuple[np.ndarray, str]:
    """Returns a Program's words, and the strings that they refer to.

    The call's arrays are the constants, the operands and the results, in that order.
    """
    return _Encoder(program).encode()


def flatten(body: Body) -> list[Let | Instruction]:
    """Lists a stream's statements as the native code numbers them."""
    code: list[Let | Instruction] = []
    _flatten(body, code)
    return code


def arrays_of(program: Program) -> list[Tensor]:
    """Lists the memories that follow the on-core buffers, in the order of their numbers."""
    return [program.workspace, program.constants, *program.operands, *program.results]


def _flatten(body: Body, code: list[Let | Instruction]) -> None:
    def jump_unless(condition: Index, region: Body, back_to: int | None = None) -> None:
        """Skips `region` unless `condition` holds."""
        position = len(code)
        code.append(Instruction("jump_unless", ()))  # its destination is not known yet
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
    """Numbers a Program's strings, variables and memories as it writes the words."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.strings: dict[str, int] = {}
        self.variables = {name_of(GROUP): 0, name_of(LANE): 1}
        self.tensors = arrays_of(program)
        self.memories = {x: number for number, x in enumerate([*BUFFERS, *self.tensors])}

    def encode(self) -> tuple[np.ndarray, str]:
        program = self.program
        streams = []
        for body in (program.cube, program.vector):
            code = flatten(body)
            streams += [len(code), *(word for item in code for word in self.statement(item))]
        sizes = [(name, program.chip.capacity(name)) for name in BUFFERS]
        sizes += [(tensor.name, tensor.size) for tensor in self.tensors]
        words = [
            self.string(program.name),
            self.string(program.chip.name),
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
        pipe = "S" if isinstance(item, Let) or item.name in JUMPS else pipe_of(item)
        yield from map(self.string, (item.name, pipe, str(item.source or "")))
        yield isinstance(item, Instruction) and finishes_late(item)
        yield isinstance(item, Instruction) and is_atomic(item)
        target = variable_set(item)
        sources = item.operands[1:] if target and isinstance(item, Instruction) else item.operands
        yield len(sources) + (target is not None)
        if target:
            yield from (self.string("target"), self.variable(name_of(target)), 0)
        for operand in sources:
            yield from self.operand(operand)

    def operand(self, operand: Operand) -> list[int]:
        if isinstance(operand, str):
            return [self.string("word"), self.string(operand)]
        if isinstance(operand, Tile | Window):
            return self.matrix(operand)
        if isinstance(operand, float):
            operand = int(np.float32(operand).view(np.int32))
        elif isinstance(operand, FloatVariable):
            operand = variable(operand.name)
        return [self.string("scalar"), *self.affine(operand, _wrap_int64)]

    def matrix(self, matrix: Tile | Window) -> list[int]:
        address: Index
        valid: tuple[Index, Index]
        if isinstance(matrix, Tile):
            address = matrix.address
            memory = self.memories[matrix.buffer]
            layout = [matrix.transposed, *matrix.shape, min(matrix.pitch, _FAR_PITCH)]
            valid = matrix.shape
        else:
            address = matrix.offset * size_of(matrix.dtype)
            memory = self.memories[matrix.tensor]
            layout = [False, *matrix.shape, min(matrix.stride, _FAR_PITCH)]
            valid = matrix.valid_extent
        return [
            self.string("memory"),
            *self.affine(address, _saturate_int64),
            memory,
            self.string(matrix.dtype),
            *layout,
            *(word for extent in valid for word in self.affine(extent, _saturate_int64)),
        ]

    def affine(self, index: Index, narrow: Callable[[int], int]) -> list[int]:
        if isinstance(index, int):
            return [narrow(index), 0]
        words = [narrow(index.constant), len(index.terms)]
        for name, coefficient in index.terms:
            words += self.variable(name), narrow(coefficient)
        return words


def _wrap_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _saturate_int64(value: int) -> int:
    return max(-(2**63), min(value, 2**63 - 1))
