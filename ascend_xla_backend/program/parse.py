"""Reads a Program back from its text. Whether it is legal is for the checker to say."""

import re
from base64 import b64decode
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from ascend_xla_backend.chip import Chip, extend_chip, shipped_chip
from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.program.control import Body, For, If, Let, Statement, While
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.instructions import INSTRUCTIONS, SYNCHRONISATION
from ascend_xla_backend.program.memory import Role, Tensor, Window
from ascend_xla_backend.program.program import BUFFERS, Instruction, Operand, Program, Tile
from ascend_xla_backend.program.scalars import (
    SIGNATURES,
    AffineExpr,
    FloatVariable,
    Index,
    variable,
)
from ascend_xla_backend.program.text import FORMAT_VERSION

MAX_DEPTH = 64
MAX_BYTES = 2**30  # of constants, and of workspace
MAX_ARRAY_BYTES = 2**36  # the most that a chip has
_T = TypeVar("_T")

_NAME = r"[A-Za-z_]\w*"
_COUNT = r"\d{1,12}"
_DTYPE = "|".join(NUMPY)
_FIGURE = rf"{_COUNT}(?:\.\d+)?(?:e-\d+)?"
_VARIABLE = r"[a-z]\w*"
_TERM = rf"(?:(?:\d{{1,30}}\*)?{_VARIABLE}|\d{{1,30}})"
_INDEX = rf"-?{_TERM}(?:[+-]{_TERM})*"
_MATRIX = rf"({_DTYPE}) ({_COUNT})x({_COUNT})/({_COUNT})"
_TILE = re.compile(rf"({'|'.join(BUFFERS)})\[({_COUNT}) {_MATRIX}(T?)\]", re.ASCII)
_WINDOW = re.compile(
    rf"@({_NAME})\[({_INDEX}) {_MATRIX}(?: rows<=({_INDEX}))?(?: columns<=({_INDEX}))?\]", re.ASCII
)


def parse(text: str, origin: str = "program text") -> Program:
    """Reads the text that `str(program)` gives. `origin` names the text in errors."""
    parser = _Parser(text, origin)
    try:
        return parser.program()
    except AscendError as error:
        raise AscendError(error.problem, Source(origin, parser.number), fix=error.fix) from None


def _index(text: str) -> Index:
    total: Index = 0
    for sign, term in re.findall(r"([+-]?)([^+-]+)", text):
        factor, _, name = term.rpartition("*")
        value = int(name) if name.isdigit() else variable(name) * int(factor or 1)
        total += value * (-1 if sign == "-" else 1)
    return total


class _Line(NamedTuple):
    number: int
    indent: int
    code: str
    comment: str


class _Parser:
    """A recursive-descent parser over lines. `number` is the line that an error should name."""

    def __init__(self, text: str, origin: str) -> None:
        self.origin = origin
        self.number = 1
        self.position = 0
        self.lines: list[_Line] = []
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
            code, _, comment = line.expandtabs(2).partition("#")
            if code.strip():
                indent = len(code) - len(code.lstrip())
                self.lines.append(_Line(number, indent, " ".join(code.split()), comment.strip()))
        self.lines.append(_Line(self.lines[-1].number if self.lines else 1, 0, "", ""))
        self.tensors: dict[str, Tensor] = {}
        self.float_variables: set[str] = set()

    @property
    def indent(self) -> int:
        return self.lines[self.position].indent

    def accept(self, pattern: str) -> re.Match[str] | None:
        number, _, code, _ = self.lines[self.position]
        if match := code and re.fullmatch(pattern, code, re.ASCII):
            self.number = number
            self.position = self.position + 1
        return match or None

    def expect(self, pattern: str, wanted: str) -> re.Match[str]:
        if match := self.accept(pattern):
            return match
        self.number, _, code, _ = self.lines[self.position]
        raise AscendError(
            f"expected {wanted}, but found {f'`{code[:60]}`' if code else 'the end'}."
        )

    def repeat(self, pattern: str, read: Callable[[re.Match[str]], _T]) -> list[_T]:
        return [read(match) for match in iter(lambda: self.accept(pattern), None)]

    # The outline

    def program(self) -> Program:
        version = int(self.expect(rf"format ({_COUNT})", "`format 1`")[1])
        if version != FORMAT_VERSION:
            raise AscendError(
                f"this version reads format {FORMAT_VERSION}.", fix="Upgrade ling-jax."
            )
        name = self.expect(rf"program ({_NAME})", "`program NAME`")[1]
        chip = self.chip()
        groups = int(self.expect(rf"groups ({_COUNT})", "`groups COUNT`")[1])
        array = rf"({_NAME}) ({_DTYPE})\[((?:{_COUNT}(?:,{_COUNT})*)?)\]"
        operands = self.repeat(rf"operand {array}(?: = ([-\d, ]+))?", self.input)
        results = self.repeat(f"result {array}", lambda match: self.array(match, "output"))
        size = self.size(
            self.expect(rf"workspace ({_COUNT})", "an operand, a result or `workspace BYTES`")
        )
        workspace = self.tensors["workspace"] = Tensor("workspace", "workspace", "u8", (size,))
        heading = (
            re.fullmatch(rf"constants ({_COUNT}):", line.code, re.ASCII) for line in self.lines
        )
        table = np.zeros(min(next((int(m[1]) for m in heading if m), 0), MAX_BYTES), np.uint8)
        constants = self.tensors["constants"] = Tensor(
            "constants", "constant", "u8", table.shape, table
        )
        cube = self.stream("cube")
        vector = self.stream("vector")
        self.size(self.expect(rf"constants ({_COUNT}):", "`constants BYTES:`"))
        self.repeat(
            rf"({_COUNT}) ((?:[\w+/]{{4}})*[\w+/=]{{4}})", lambda match: _fill(table, match)
        )
        self.expect("end", "a row of constants or `end`")
        if self.position < len(self.lines) - 1:
            self.expect("(?!)", "nothing after `end`")
        inputs = tuple(self.tensors[name] for name in operands)
        outputs = tuple(self.tensors[name] for name in results)
        return Program(name, chip, groups, inputs, outputs, constants, workspace, cube, vector)

    def chip(self) -> Chip:
        match = self.expect(rf"chip (\S+)(?: extends (\S+)((?: \w+={_FIGURE})*))?", "`chip NAME`")
        if not match[2]:
            return shipped_chip(match[1])
        changes = {key: float(value) for key, value in re.findall(r"(\w+)=(\S+)", match[3])}
        return extend_chip(match[1], match[2], changes)

    def input(self, match: re.Match[str]) -> str:
        name = self.array(match, "input")
        if match[4]:
            tensor = self.tensors[name]
            words = match[4].replace(" ", "").split(",")
            fit = all(re.fullmatch(r"-?\d{1,10}", x) and -(2**31) <= int(x) < 2**31 for x in words)
            if tensor.dtype != "i32" or len(words) != prod(tensor.shape) or not fit:
                raise AscendError("only an i32 operand takes values, one for each element.")
            data = np.array(list(map(int, words)), np.int32).reshape(tensor.shape)
            self.tensors[name] = replace(tensor, data=data)
        return name

    def array(self, match: re.Match[str], role: Role) -> str:
        name = match[1]
        shape = tuple(int(size) for size in match[3].split(",") if size)
        earlier = self.tensors.get(name)
        tensor = Tensor(name, role, match[2], shape)
        if name in ("constants", "workspace") or (earlier and earlier.role == role):
            raise AscendError(f"the name `{name}` is taken.", fix="Choose another.")
        if earlier and (earlier.dtype, earlier.shape) != (tensor.dtype, shape):
            raise AscendError(f"result `{name}` must have the type and shape of its operand.")
        if prod(shape) * NUMPY[tensor.dtype].itemsize > MAX_ARRAY_BYTES:
            raise AscendError(f"`{name}` is over the limit of {MAX_ARRAY_BYTES >> 30} GiB.")
        self.tensors[name] = tensor
        return name

    def size(self, match: re.Match[str]) -> int:
        if int(match[1]) > MAX_BYTES:
            raise AscendError(f"the limit is {MAX_BYTES} bytes.")
        return int(match[1])

    # Statements

    def stream(self, core: str) -> Body:
        self.expect(f"{core}:", f"`{core}:`")
        self.float_variables = set()
        return self.body(0, 0)

    def body(self, outer_indent: int, depth: int) -> Body:
        if depth > MAX_DEPTH:
            raise AscendError(f"loops and branches nest at most {MAX_DEPTH} deep.")
        statements = []
        indent = self.indent
        while self.indent > outer_indent:
            if self.indent != indent:
                self.expect("(?!)", "the indentation of the lines before")
            statements.append(self.statement(lambda: self.body(indent, depth + 1), indent))
        return tuple(statements)

    def statement(self, nested: Callable[[], Body], indent: int) -> Statement:
        if match := self.accept(
            rf"for ({_VARIABLE}) from ({_INDEX}) to ({_INDEX}) by ([1-9]\d{{0,8}}):"
        ):
            return For(
                variable(match[1]), _index(match[2]), _index(match[3]), int(match[4]), nested()
            )
        if match := self.accept(rf"if ({_INDEX}):"):
            body = nested()
            has_else = self.indent == indent and self.accept("else:")
            return If(_index(match[1]), body, nested() if has_else else ())
        if self.accept("loop:"):
            head = nested()
            return While(head, _index(self.expect(rf"while ({_INDEX}):", "`while`")[1]), nested())
        comment = re.fullmatch(r"(.*):(\d{1,9})", self.lines[self.position].comment, re.ASCII)
        match = self.expect(rf"(?:({_VARIABLE}) = )?({_NAME}) (.*[^:])", "a statement")
        target = match[1]
        name = match[2]
        source = (
            Source(comment[1], int(comment[2]))
            if comment
            else Source(self.origin, self.number, True)
        )
        if name not in ((*SIGNATURES, "load") if target else (*INSTRUCTIONS, *SYNCHRONISATION)):
            raise AscendError(f"there is no {'operation' if target else 'instruction'} `{name}`.")
        operands = tuple(self.operand(word.strip()) for word in match[3].split(","))
        if target:
            is_float = _holds_floats(operands[0]) if name == "load" else SIGNATURES[name][0] == "f"
            scalars = tuple(x for x in operands if not isinstance(x, Tile | str))
            if len(scalars) < len(operands):
                raise AscendError(f"`{name}` takes no tile, pipe or mode.", fix="Give it scalars.")
            return Let(self.declare(target, is_float), name, scalars, source)
        if name == "GETVALUE" and re.fullmatch(_VARIABLE, target := str(operands[0])):
            operands = self.declare(target, _holds_floats(operands[-1])), *operands[1:]
        return Instruction(name, operands, source)

    def declare(self, name: str, is_float: bool) -> AffineExpr | FloatVariable:
        if not is_float:
            return variable(name)
        self.float_variables.add(name)
        return FloatVariable(name)

    def operand(self, text: str) -> Operand:
        if match := _TILE.fullmatch(text):
            address, rows, columns, pitch = (int(match[n]) for n in (2, 4, 5, 6))
            return Tile(match[1], address, match[3], rows, columns, pitch, bool(match[7]))
        if match := _WINDOW.fullmatch(text):
            if match[1] not in self.tensors:
                raise AscendError(
                    f"there is no array `{match[1]}`.", fix="Declare it as an operand."
                )
            rows, columns, stride = (int(match[n]) for n in (4, 5, 6))
            window = Window(
                self.tensors[match[1]], match[3], _index(match[2]), rows, columns, stride
            )
            valid_rows, valid_columns = (_index(match[n]) if match[n] else None for n in (7, 8))
            return replace(window, valid_rows=valid_rows, valid_columns=valid_columns)
        if re.fullmatch(r"-?(inf|nan|\d+\.\d*(e[+-]?\d+)?|\d+e[+-]?\d+)", text, re.ASCII):
            return float(text)
        if re.fullmatch(_INDEX, text, re.ASCII):
            return FloatVariable(text) if text in self.float_variables else _index(text)
        if re.fullmatch("[A-Z][A-Z0-9]*", text):
            return text
        raise AscendError(f"`{text[:60]}` is not a tile, a window, a number or a variable.")


def _holds_floats(operand: object) -> bool:
    return getattr(operand, "dtype", None) in FLOATS


def _fill(table: np.ndarray, match: re.Match[str]) -> None:
    try:
        row = np.frombuffer(b64decode(match[2], validate=True), np.uint8)
    except ValueError:
        raise AscendError("this row of constants is not valid base64.") from None
    if int(match[1]) + row.size > table.size:
        raise AscendError(f"this row runs past the {table.size} bytes of constants.")
    table[int(match[1]) :][: row.size] = row
