"""Prints a kernel in any dialect as text, which `parser.py` reads back.

Scalars, windows, instructions and control flow look as they do in a Program's text.
"""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from ascend_xla_backend.kernel.ir.kernels import KernelIR, MachineKernel, PlacedKernel, TileKernel
from ascend_xla_backend.kernel.ir.machine import CubeCall, MachineOp, map_operands
from ascend_xla_backend.kernel.ir.operations import (
    EFFECTS,
    Along,
    Corner,
    Elements,
    Op,
    Operand,
    Pto,
    Transposed,
)
from ascend_xla_backend.program.control import Body, Let, map_basic_blocks, operands_of, walk
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.memory import Tensor, Tile, Window
from ascend_xla_backend.program.program import Instruction, Program
from ascend_xla_backend.program.text import format_body, format_operand

DIALECTS = {TileKernel: "tile", MachineKernel: "machine", PlacedKernel: "placed"}
MAX_LISTED = 64  # a constant with more elements is printed as base64


def format_kernel(kernel: KernelIR | Program) -> str:
    return str(kernel) if isinstance(kernel, Program) else Printer(kernel).text()


def sections_of(kernel: KernelIR) -> dict[str, Body[Op | MachineOp]]:
    """A kernel's top-level bodies, by their headings in the text."""
    if isinstance(kernel, PlacedKernel):
        return {"cube": kernel.cube, "vector": kernel.vector}
    prologue: dict[str, Body[Op | MachineOp]] = {"prologue": kernel.prologue}
    return (prologue if kernel.prologue else {}) | {"body": kernel.body}


class Printer:
    """Numbers a kernel's tiles, and gives each of its arrays a name of its own."""

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self._numbers: dict[Op, int] = {}
        self._arrays: dict[Tensor, Tensor] = {}  # each under its printed name
        self._names: set[str] = set()
        interface = kernel.interface
        packed = None if isinstance(kernel, TileKernel) else kernel.packed
        for tensor in (*interface.operands, *interface.results):
            self._declare(tensor)
        for tensor in (packed.constants, packed.workspace) if packed else ():
            self._declare(tensor)
        for body in sections_of(kernel).values():
            for statement in walk(body):
                if isinstance(statement, Op) and statement.kind not in EFFECTS:
                    self._numbers.setdefault(statement, len(self._numbers))
                for x in operands_of(statement):
                    if isinstance(x, Window):
                        self._declare(x.tensor)

    def _declare(self, tensor: Tensor) -> None:
        if tensor in self._arrays:
            return
        names = (f"{tensor.name}{number or ''}" for number in count())
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        self._arrays[tensor] = replace(tensor, name=name)

    def text(self) -> str:
        lines = list(self._header())
        for heading, body in sections_of(self.kernel).items():
            named = map_basic_blocks(body, lambda block: tuple(map(self._with_names, block)))
            lines += [f"{heading}:", *format_body(named, self.statement)]
        return "\n".join([*lines, ""])

    def _header(self) -> Iterator[str]:
        kernel = self.kernel
        interface = kernel.interface
        yield f"{DIALECTS[type(kernel)]} kernel {interface.name}"
        for tensor in interface.operands:
            yield f"operand {self._array(tensor)}"
        for tensor in interface.results:
            yield f"result {self._array(tensor)}"
        for tensor in self._arrays:
            if tensor not in interface.operands + interface.results:
                yield f"{tensor.role} {self._array(tensor)}"
        if isinstance(kernel, PlacedKernel):
            yield f"groups {kernel.groups}"
            yield from (f"streamed {self._arrays[x].name}" for x in kernel.streamed)
            return
        for axis in kernel.parallel:
            yield f"parallel {axis.variable} < {axis.extent}"
        if isinstance(kernel, TileKernel):
            yield f"buffers {kernel.buffers}"

    def _array(self, tensor: Tensor) -> str:
        text = f"{self._arrays[tensor].name} {tensor.dtype}[{','.join(map(str, tensor.shape))}]"
        if tensor.is_pinned:
            text += " pinned"
        if tensor.data is not None and tensor.data.size:
            text += f" = {_elements(tensor.data, tensor.dtype)}"
        return text

    def statement(self, statement: Let | Op | MachineOp) -> str:
        """One statement that has no regions."""
        operands = ", ".join(map(self._operand, statement.operands))
        if isinstance(statement, Let):
            return f"{statement.target} = {statement.name} {operands}"
        if isinstance(statement, Instruction):
            return f"{statement.name} {operands}"
        if isinstance(statement, CubeCall):
            return _line(statement.kind, operands, _call_attributes(statement) + _scale(statement))
        text = _line(statement.name, operands, _op_attributes(statement) + _scale(statement))
        if statement.kind in EFFECTS:
            return text
        rows, columns = statement.shape
        return f"{self._operand(statement)}: {statement.dtype} {rows}x{columns} = {text}"

    def _with_names(self, statement: Let | Op | MachineOp) -> Let | Op | MachineOp:
        """`format_body` prints a Let itself, so its windows are renamed first."""
        return map_operands(statement, self._named) if isinstance(statement, Let) else statement

    def _named(self, window: Window) -> Window:
        return replace(window, tensor=self._arrays[window.tensor])

    def _operand(self, x: Operand | Tile | str) -> str:
        if isinstance(x, Op):
            return f"%{self._numbers.get(x, '?')}"
        return format_operand(self._named(x) if isinstance(x, Window) else x)


def _line(name: str, operands: str, attributes: list[str]) -> str:
    text = f"{name} {operands}".rstrip()
    return f"{text} {{{' '.join(attributes)}}}" if attributes else text


def _scale(statement: Op | CubeCall) -> list[str]:
    return [] if statement.scale is None else [f"scale={statement.scale}"]


def _op_attributes(op: Op) -> list[str]:
    match op.attribute:
        case Along(axis):
            return [f"axis={axis}"]
        case Corner(row, column):
            return [f"row={row}", f"column={column}"]
        case Elements(array):
            return [f"elements={_elements(array, op.dtype)}"]
        case Transposed(flags):
            return _transposed(flags)
        case Pto(_, mode, pitch):
            given = {"mode": mode, "pitch": pitch}
            return [f"{key}={value}" for key, value in given.items() if value is not None]
    return []


def _call_attributes(call: CubeCall) -> list[str]:
    marks = {"waits": call.waits, "signals": call.signals}
    return _transposed(call.transposed) + [mark for mark, is_set in marks.items() if is_set]


def _transposed(flags: Sequence[bool]) -> list[str]:
    """As in BLAS, T stands for a factor that is stored transposed, and N for one that is not."""
    letters = "".join("T" if flag else "N" for flag in flags)
    return [f"transposed={letters}"] if any(flags) else []


def _elements(array: np.ndarray, dtype: str) -> str:
    if array.size > MAX_LISTED:
        return f"base64:{b64encode(array.astype(NUMPY[dtype]).tobytes()).decode()}"
    return ",".join(map(str, array.astype(np.float32 if dtype in FLOATS else np.int64).flat))
