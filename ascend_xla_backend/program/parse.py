"""Reads a Program back from its text. Whether it is legal is for the checker to say."""

import re
from base64 import b64decode
from dataclasses import replace
from math import prod

import numpy as np

from ascend_xla_backend.chip import Chip, extend_chip, shipped_chip
from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.memory import Role, Tensor
from ascend_xla_backend.program.program import Instruction, Program
from ascend_xla_backend.program.statement_parser import COUNT, DTYPE, NAME, StatementParser
from ascend_xla_backend.program.text import FORMAT_VERSION

MAX_BYTES = 2**30  # of constants, and of workspace
MAX_ARRAY_BYTES = 2**36  # the most that a chip has

ARRAY_TYPE = rf"({DTYPE})\[((?:{COUNT}(?:,{COUNT})*)?)\]"
_FIGURE = rf"{COUNT}(?:\.\d+)?(?:e-\d+)?"


def parse_program(text: str, origin: str = "program text") -> Program:
    """Reads the text that `str(program)` gives. `origin` names the text in errors."""
    parser = ProgramParser(text, origin)
    with parser.locating_errors():
        program = parser.program()
        parser.expect_end("nothing after `end`")
        return program


class ProgramParser(StatementParser[Instruction]):
    """Reads a Program's header, its two streams and its constants."""

    def leaf(self, source: Source) -> Instruction:
        return self.instruction(source)

    def program(self) -> Program:
        version = int(self.expect(rf"format ({COUNT})", f"`format {FORMAT_VERSION}`")[1])
        if not 1 <= version <= FORMAT_VERSION:
            raise AscendError(
                f"this version reads formats 1 to {FORMAT_VERSION}.", fix="Upgrade ling-jax."
            )
        name = self.expect(rf"program ({NAME})", "`program NAME`")[1]
        self.tensors = {}
        chip = self.chip()
        groups = int(self.expect(rf"groups ({COUNT})", "`groups COUNT`")[1])
        array = rf"({NAME}) {ARRAY_TYPE}"
        operands = self.repeat(rf"operand {array}(?: = ([-\d, ]+))?", self.input)
        results = self.repeat(f"result {array}", lambda match: self.array(match, "output"))
        size = self.size(
            self.expect(rf"workspace ({COUNT})", "an operand, a result or `workspace BYTES`")
        )
        workspace = self.tensors["workspace"] = Tensor("workspace", "workspace", "u8", (size,))
        ahead = (line.code for line in self.lines[self.position :] if line.code.endswith(":"))
        heading = (re.fullmatch(rf"constants ({COUNT}):", code, re.ASCII) for code in ahead)
        table = np.zeros(min(next((int(m[1]) for m in heading if m), 0), MAX_BYTES), np.uint8)
        constants = self.tensors["constants"] = Tensor(
            "constants", "constant", "u8", table.shape, table
        )
        cube = self.section("cube")
        vector = self.section("vector")
        arithmetic = self.body(0, 0) if self.accept("arithmetic:") else ()
        self.size(self.expect(rf"constants ({COUNT}):", "`constants BYTES:`"))
        self.fill(table)
        self.expect("end", "a row of constants or `end`")
        inputs = tuple(self.tensors[name] for name in operands)
        outputs = tuple(self.tensors[name] for name in results)
        return Program(
            name,
            chip,
            groups,
            inputs,
            outputs,
            constants,
            workspace,
            cube,
            vector,
            arithmetic,
            text_format=version,
        )

    def chip(self) -> Chip:
        match = self.expect(rf"chip (\S+)(?: extends (\S+)((?: \w+={_FIGURE})*))?", "`chip NAME`")
        if not match[2]:
            return shipped_chip(match[1])
        changes = {key: float(value) for key, value in re.findall(r"(\w+)=(\S+)", match[3])}
        return extend_chip(match[1], match[2], changes)

    def fill(self, table: np.ndarray) -> None:
        """Reads rows of bytes into a table."""
        self.repeat(rf"({COUNT}) ((?:[\w+/]{{4}})*[\w+/=]{{4}})", lambda match: _fill(table, match))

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


def _fill(table: np.ndarray, match: re.Match[str]) -> None:
    try:
        row = np.frombuffer(b64decode(match[2], validate=True), np.uint8)
    except ValueError:
        raise AscendError("this row of constants is not valid base64.") from None
    if int(match[1]) + row.size > table.size:
        raise AscendError(f"this row runs past the {table.size} bytes of constants.")
    table[int(match[1]) :][: row.size] = row
