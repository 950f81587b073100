"""Reads an Executable back from its text. Whether it is safe is for the checker to say."""

import re
from dataclasses import replace
from typing import cast, get_args
from urllib.parse import unquote

import numpy as np

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.executable_text import FORMAT_VERSION
from ascend_xla_backend.program.parse import (
    ARRAY_TYPE,
    MAX_ARRAY_BYTES,
    MAX_BYTES,
    ProgramParser,
    parse_program,
)
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.statement_parser import COUNT, DTYPE, MAX_DEPTH, NAME
from ascend_xla_backend.program.steps import (
    Branch,
    Buffer,
    BufferRole,
    Collective,
    CollectiveKind,
    Launch,
    Loop,
    Reduction,
    Step,
    Steps,
)

MAX_RANKS = 2**16

_LABEL = rf"{NAME}(?:\.{COUNT})?"
_BUFFER = r"%(\w+)"
_BUFFERS = r"\(((?:%\w+(?:, ?%\w+)*)?)\)"
_GROUP = rf"{COUNT}(?:,{COUNT})*"
_SCOPE = r"(?: in (\S+))?"
_DECLARATION = rf"({'|'.join(get_args(BufferRole))}) {_BUFFER} {ARRAY_TYPE}(?: at ({COUNT}))?"
_LAUNCH = rf"launch ({_LABEL}){_BUFFERS} -> {_BUFFERS}(?: with ([\w,]+))?{_SCOPE}"
_COLLECTIVE = (
    rf"({'|'.join(get_args(CollectiveKind))}) ({DTYPE}) {_BUFFER} -> {_BUFFER}"
    rf"(?: by ({'|'.join(get_args(Reduction))}))? among \[((?:{_GROUP}(?:;{_GROUP})*)?)\]{_SCOPE}"
)


def parse(text: str, origin: str = "program text") -> Program | Executable:
    """Reads the text that `str` gives of a Program or an Executable. Errors name it `origin`."""
    return (parse_executable if is_executable_text(text) else parse_program)(text, origin)


def parse_executable(text: str, origin: str = "executable text") -> Executable:
    """Reads the text that `str(executable)` gives. `origin` names the text in errors."""
    parser = _ExecutableParser(text, origin)
    with parser.locating_errors():
        return parser.executable()


def is_executable_text(text: str) -> bool:
    """Tells an Executable's text from a Program's, by its heading."""
    return bool(re.search(r"(?:^|[\r\n])[ \t]*executable\s", text))


class _ExecutableParser(ProgramParser):
    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text, origin)
        self._programs: dict[str, Program] = {}
        self._buffers: dict[str, Buffer] = {}

    def executable(self) -> Executable:
        version = int(self.expect(rf"format ({COUNT})", f"`format {FORMAT_VERSION}`")[1])
        name = self.expect(rf"executable ({NAME})", "`executable NAME`")[1]
        if version != FORMAT_VERSION:
            raise AscendError(
                f"this version reads Executables of format {FORMAT_VERSION}, not {version}.",
                fix="Upgrade ling-jax.",
            )
        chip = self.chip()
        ranks = int(self.expect(rf"ranks ({COUNT})", "`ranks COUNT`")[1])
        if not 1 <= ranks <= MAX_RANKS:
            raise AscendError(f"there may be 1 to {MAX_RANKS} ranks.")
        self.repeat(rf"kernel ({_LABEL})", self._kernel)
        self.repeat(_DECLARATION, self._declare)
        arguments = self._list(self.expect(f"takes {_BUFFERS}", "a buffer or `takes (...)`")[1])
        results = self._list(self.expect(f"returns {_BUFFERS}", "`returns (...)`")[1])
        self.expect("steps:", "`steps:`")
        steps = self._steps(outer_indent=0, depth=0)
        self.expect("end", "a step or `end`")
        self.expect_end("nothing after `end`")
        return Executable(name, chip, ranks, arguments, results, steps)

    def _kernel(self, match: re.Match[str]) -> None:
        if match[1] in self._programs:
            raise AscendError(f"the name `{match[1]}` is taken.", fix="Choose another.")
        self._programs[match[1]] = self.program()

    def _declare(self, match: re.Match[str]) -> None:
        role, name, dtype, sizes, offset = match.groups()
        if name in self._buffers:
            raise AscendError(f"the name `%{name}` is taken.", fix="Choose another.")
        if (role == "temporary") != (offset is not None):
            raise AscendError("a temporary, and no other buffer, is placed with `at OFFSET`.")
        shape = tuple(int(size) for size in sizes.split(",") if size)
        buffer = Buffer(name, cast(BufferRole, role), dtype, shape, int(offset or 0))
        limit = MAX_BYTES if role == "constant" else MAX_ARRAY_BYTES
        if buffer.offset + buffer.size > limit:
            raise AscendError(f"`%{name}` ends past the limit of {limit >> 30} GiB.")
        if role == "constant":
            table = np.zeros(buffer.size, np.uint8)
            self.fill(table)
            buffer = replace(buffer, data=table.view(NUMPY[dtype]).reshape(shape))
        self._buffers[name] = buffer

    def _buffer(self, name: str) -> Buffer:
        if name not in self._buffers:
            raise AscendError(f"there is no buffer `%{name}`.", fix="Declare it.")
        return self._buffers[name]

    def _list(self, text: str) -> tuple[Buffer, ...]:
        return tuple(map(self._buffer, re.findall(_BUFFER, text)))

    def _steps(self, outer_indent: int, depth: int) -> Steps:
        if depth > MAX_DEPTH:
            raise AscendError(f"loops and branches nest at most {MAX_DEPTH} deep.")
        steps = []
        indent = self.indent
        while self.indent == indent > outer_indent:
            steps.append(self._step(indent, depth + 1))
        return tuple(steps)

    def _step(self, indent: int, depth: int) -> Step:
        source = self.source()
        if match := self.accept(_LAUNCH):
            if match[1] not in self._programs:
                raise AscendError(f"there is no kernel `{match[1]}`.")
            operands, results = map(self._list, match.group(2, 3))
            kernels = tuple(re.findall(NAME, match[4] or ""))
            scope = unquote(match[5] or "")
            return Launch(self._programs[match[1]], operands, results, scope, source, kernels)
        if self.accept("loop:"):
            head = self._steps(indent, depth)
            condition = self._buffer(self.expect(f"while {_BUFFER}:", "`while %BUFFER:`")[1])
            return Loop(head, condition, self._steps(indent, depth))
        if match := self.accept(f"switch {_BUFFER}"):
            index = self._buffer(match[1])
            cases: list[Steps] = []
            while self.indent == indent and self.accept(f"case {len(cases)}:"):
                cases.append(self._steps(indent, depth))
            return Branch(index, tuple(cases))
        match = self.expect(_COLLECTIVE, "a launch, a collective, `loop:` or `switch`")
        kind, dtype, operand, result, reduction, groups, scope = match.groups()
        return Collective(
            cast(CollectiveKind, kind),
            dtype,
            tuple(tuple(map(int, group.split(","))) for group in groups.split(";") if group),
            self._buffer(operand),
            self._buffer(result),
            cast(Reduction, reduction or "sum"),
            unquote(scope or ""),
            source,
        )
