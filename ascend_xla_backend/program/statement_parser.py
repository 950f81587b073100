"""Reads the statements and operands that a Program's text shares with the compiler's IR."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.program.control import Body, For, If, Let, M, Statement, While
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.instructions import INSTRUCTIONS, SYNCHRONISATION
from ascend_xla_backend.program.memory import Tensor, Tile, Window
from ascend_xla_backend.program.program import BUFFERS, Instruction, Operand
from ascend_xla_backend.program.scalars import SIGNATURES, FloatVariable, Index, Variable, variable

MAX_DEPTH = 64
_T = TypeVar("_T")

# Regular expressions for the words of the text.
NAME = r"[A-Za-z_]\w*"
COUNT = r"\d{1,12}"
DTYPE = "|".join(NUMPY)
VARIABLE = r"[a-z]\w*"
_TERM = rf"(?:(?:\d{{1,30}}\*)?{VARIABLE}|\d{{1,30}})"
INDEX = rf"-?{_TERM}(?:[+-]{_TERM})*"
_MATRIX = rf"({DTYPE}) ({COUNT})x({COUNT})/({COUNT})"
_TILE = re.compile(rf"({'|'.join(BUFFERS)})\[({COUNT}) {_MATRIX}(T?)\]", re.ASCII)
_WINDOW = re.compile(
    rf"@({NAME})\[({INDEX}) {_MATRIX}(?: rows<=({INDEX}))?(?: columns<=({INDEX}))?"
    rf"((?: margin={INDEX})*)\]",
    re.ASCII,
)
_OPERANDS = r"(.*[^:])"
_NOTHING = "(?!)"


def parse_index(text: str) -> Index:
    """Reads an affine expression that matches INDEX."""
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


class StatementParser(ABC, Generic[M]):
    """A recursive-descent parser over lines. A subclass reads the leaves of its own dialect."""

    def __init__(self, text: str, origin: str) -> None:
        self.origin = origin
        self.number = 1  # the line that an error should name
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

    @abstractmethod
    def leaf(self, source: Source) -> M:
        """Reads the next line, which is neither control flow nor a scalar statement."""

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Gives each error the line of the text at which it was found."""
        try:
            yield
        except AscendError as error:
            source = Source(self.origin, self.number)
            raise AscendError(error.problem, source, fix=error.fix) from None

    # Lines

    @property
    def indent(self) -> int:
        return self.lines[self.position].indent

    def accept(self, pattern: str) -> re.Match[str] | None:
        """Takes the next line, if it matches."""
        line = self.lines[self.position]
        match = re.fullmatch(pattern, line.code, re.ASCII) if line.code else None
        if match:
            self.number = line.number
            self.position += 1
        return match

    def expect(self, pattern: str, wanted: str) -> re.Match[str]:
        """Takes the next line, which must match. `wanted` describes it in the error."""
        if match := self.accept(pattern):
            return match
        line = self.lines[self.position]
        self.number = line.number
        found = f"`{line.code[:60]}`" if line.code else "the end"
        raise AscendError(f"expected {wanted}, but found {found}.")

    def expect_end(self, wanted: str) -> None:
        if self.position < len(self.lines) - 1:
            self.expect(_NOTHING, wanted)

    def repeat(self, pattern: str, read: Callable[[re.Match[str]], _T]) -> list[_T]:
        """Reads lines for as long as they match."""
        return [read(match) for match in iter(lambda: self.accept(pattern), None)]

    # Statements

    def section(self, heading: str) -> Body[M]:
        """Reads a heading, and the statements that are indented under it."""
        self.expect(f"{heading}:", f"`{heading}:`")
        self.float_variables = set()
        return self.body(0, 0)

    def body(self, outer_indent: int, depth: int) -> Body[M]:
        if depth > MAX_DEPTH:
            raise AscendError(f"loops and branches nest at most {MAX_DEPTH} deep.")
        statements = []
        indent = self.indent
        while self.indent > outer_indent:
            if self.indent != indent:
                self.expect(_NOTHING, "the indentation of the lines before")
            statements.append(self._statement(lambda: self.body(indent, depth + 1), indent))
        return tuple(statements)

    def _statement(self, nested: Callable[[], Body[M]], indent: int) -> Statement[M]:
        source = self.source()
        if match := self.accept(
            rf"for ({VARIABLE}) from ({INDEX}) to ({INDEX}) by ([1-9]\d{{0,8}}):"
        ):
            index, start, stop, step = match.groups()
            return For(variable(index), parse_index(start), parse_index(stop), int(step), nested())
        if match := self.accept(rf"if ({INDEX}):"):
            body = nested()
            has_else = self.indent == indent and self.accept("else:")
            return If(parse_index(match[1]), body, nested() if has_else else ())
        if self.accept("loop:"):
            head = nested()
            condition = parse_index(self.expect(rf"while ({INDEX}):", "`while`")[1])
            return While(head, condition, nested())
        if match := self.accept(rf"({VARIABLE}) = ({NAME}) {_OPERANDS}"):
            return self._let(match[1], match[2], match[3], source)
        return self.leaf(source)

    def source(self) -> Source:
        """Returns the source that the next line's comment names, or else that line itself."""
        line = self.lines[self.position]
        named = re.fullmatch(r"(.*):(\d{1,9})", line.comment, re.ASCII)
        return Source(named[1], int(named[2])) if named else Source(self.origin, line.number, True)

    def _let(self, target: str, name: str, text: str, source: Source) -> Let:
        if name != "load" and name not in SIGNATURES:
            raise AscendError(f"there is no operation `{name}`.")
        operands = self.operands(text)
        scalars = tuple(x for x in operands if not isinstance(x, Tile | str))
        if len(scalars) < len(operands):
            raise AscendError(f"`{name}` takes no tile, pipe or mode.", fix="Give it scalars.")
        is_float = _holds_floats(operands[0]) if name == "load" else SIGNATURES[name][0] == "f"
        return Let(self.declare(target, is_float), name, scalars, source)

    def instruction(self, source: Source) -> Instruction:
        name, text = self.expect(rf"({NAME}) {_OPERANDS}", "a statement").groups()
        if name not in INSTRUCTIONS and name not in SYNCHRONISATION:
            raise AscendError(f"there is no instruction `{name}`.")
        operands = self.operands(text)
        if name == "GETVALUE" and re.fullmatch(VARIABLE, target := str(operands[0])):
            operands[0] = self.declare(target, _holds_floats(operands[-1]))
        return Instruction(name, tuple(operands), source)

    def declare(self, name: str, is_float: bool) -> Variable:
        if not is_float:
            return variable(name)
        self.float_variables.add(name)
        return FloatVariable(name)

    # Operands

    def operands(self, text: str) -> list[Operand]:
        return [self.operand(word.strip()) for word in text.split(",")]

    def operand(self, text: str) -> Operand:
        if match := _TILE.fullmatch(text):
            address, rows, columns, pitch = (int(match[n]) for n in (2, 4, 5, 6))
            return Tile(match[1], address, match[3], rows, columns, pitch, bool(match[7]))
        if match := _WINDOW.fullmatch(text):
            return self._window(match)
        if re.fullmatch(r"-?(inf|nan|\d+\.\d*(e[+-]?\d+)?|\d+e[+-]?\d+)", text, re.ASCII):
            return float(text)
        if re.fullmatch(INDEX, text, re.ASCII):
            return FloatVariable(text) if text in self.float_variables else parse_index(text)
        if re.fullmatch("[A-Z][A-Z0-9]*", text):
            return text
        raise AscendError(f"`{text[:60]}` is not a tile, a window, a number or a variable.")

    def _window(self, match: re.Match[str]) -> Window:
        if match[1] not in self.tensors:
            raise AscendError(f"there is no array `{match[1]}`.", fix="Declare it as an operand.")
        tensor = self.tensors[match[1]]
        offset = parse_index(match[2])
        rows, columns, stride = (int(match[n]) for n in (4, 5, 6))
        valid_rows, valid_columns = (parse_index(match[n]) if match[n] else None for n in (7, 8))
        margins = tuple(map(parse_index, match[9].split(" margin=")[1:]))
        return Window(
            tensor, match[3], offset, rows, columns, stride, valid_rows, valid_columns, margins
        )


def _holds_floats(operand: Operand) -> bool:
    return isinstance(operand, Tile | Window) and operand.dtype in FLOATS
