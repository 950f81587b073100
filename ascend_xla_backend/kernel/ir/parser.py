"""Reads a kernel back from the text that `printer.py` gives, so that tests can be written as text.

Whether the kernel is well formed is for the verifier to say.
"""

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.kernel.ir.kernels import (
    KernelInterface,
    KernelIR,
    MachineKernel,
    PackedArrays,
    ParallelAxis,
    PlacedKernel,
    TileKernel,
)
from ascend_xla_backend.kernel.ir.machine import CallKind, CubeCall, MachineOp
from ascend_xla_backend.kernel.ir.operations import (
    EFFECTS,
    OP_SIGNATURES,
    Along,
    Attribute,
    Corner,
    Elements,
    Kind,
    Op,
    Operand,
    Pto,
    Scale,
    Shape,
    Transposed,
    barrier,
)
from ascend_xla_backend.program.control import Let, M
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.memory import Role, Tensor, Tile, Window
from ascend_xla_backend.program.scalars import Variable, variable
from ascend_xla_backend.program.statement_parser import (
    COUNT,
    DTYPE,
    INDEX,
    NAME,
    VARIABLE,
    StatementParser,
    parse_index,
)

_ROLES: dict[str, Role] = {
    "operand": "input",
    "result": "output",
    "constant": "constant",
    "workspace": "workspace",
    "temporary": "temporary",
    "resident": "resident",
}
_ARRAY = rf"({'|'.join(_ROLES)}) ({NAME}) ({DTYPE})\[((?:{COUNT},?)*)\]( pinned)?(?: = (\S+))?"
_OPERATION = rf"(?P<name>{NAME})(?: (?P<operands>[^{{]*?))?(?: \{{(?P<attributes>.*)\}})?"
_RESULT = rf"(?P<result>%\w+): (?P<dtype>{DTYPE}) (?P<rows>{COUNT})x(?P<columns>{COUNT}) = "
_KINDS = {kind.value: kind for kind in Kind if kind is not Kind.PTO}


def parse_kernel(text: str, origin: str = "kernel text") -> KernelIR:
    """Reads a kernel in any dialect. `origin` names the text in errors."""
    parser = (
        _TileParser(text, origin) if text.split()[:1] == ["tile"] else _MachineParser(text, origin)
    )
    with parser.locating_errors():
        kernel = parser.kernel()
        parser.expect_end("an indented statement")
    return kernel


class _KernelParser(StatementParser[M]):
    """Reads the parts that all dialects share."""

    def interface(self, name: str) -> KernelInterface:
        arrays = self.repeat(_ARRAY, self._array)
        operands = (self.tensors[x.name] for x in arrays if x.role == "input")
        results = (x for x in arrays if x.role == "output")
        return KernelInterface(name, tuple(operands), tuple(results))

    def _array(self, match: re.Match[str]) -> Tensor:
        """Declares an array. A result with an operand's name takes that operand's place."""
        word, name, dtype, sizes, pinned, elements = match.groups()
        shape = tuple(int(size) for size in sizes.split(",") if size)
        data = _elements(elements or "", dtype, shape) if elements or 0 in shape else None
        self.tensors[name] = Tensor(name, _ROLES[word], dtype, shape, data, bool(pinned))
        return self.tensors[name]

    def parallel_axes(self) -> tuple[ParallelAxis, ...]:
        def axis(match: re.Match[str]) -> ParallelAxis:
            return ParallelAxis(variable(match[1]), parse_index(match[2]))

        return tuple(self.repeat(rf"parallel ({VARIABLE}) < ({INDEX})", axis))

    def prologue(self) -> tuple[Let, ...]:
        body = self.body(0, 0) if self.accept("prologue:") else ()
        lets = tuple(statement for statement in body if isinstance(statement, Let))
        if lets != body:
            raise AscendError("a prologue holds only scalar statements.")
        return lets


class _TileParser(_KernelParser[Op]):
    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text, origin)
        self.tiles: dict[str, Op] = {}

    def kernel(self) -> TileKernel:
        interface = self.interface(self.expect(rf"tile kernel ({NAME})", "`tile kernel NAME`")[1])
        parallel = self.parallel_axes()
        buffers = self.accept(rf"buffers ({COUNT})")
        prologue = self.prologue()
        body = self.section("body")
        return TileKernel(interface, prologue, parallel, body, int(buffers[1]) if buffers else 1)

    def leaf(self, source: Source) -> Op:
        match = self.expect(rf"(?:{_RESULT})?{_OPERATION}", "an operation")
        name = match["name"]
        if name not in _KINDS and not name.isupper():
            raise AscendError(f"there is no operation `{name}`.")
        kind = _KINDS.get(name, Kind.PTO)
        if (kind in EFFECTS) == bool(match["result"]):
            raise AscendError(f"`{name}` gives {'no' if kind in EFFECTS else 'a'} tile.")
        operands = [self._tile_operand(word) for word in _words(match["operands"])]
        if kind in EFFECTS:
            shape, dtype = _type_of_effect(operands)
        else:
            shape = int(match["rows"]), int(match["columns"])
            dtype = match["dtype"]
        if kind is Kind.EXTRACT and operands and isinstance(operands[0], Variable):
            operands[0] = self.declare(str(operands[0]), dtype in FLOATS)
        op = Op(kind, tuple(operands), shape, dtype, source=source)
        op = replace(op, attribute=_attribute(op, name, _attributes(match["attributes"])))
        if match["result"]:
            self.tiles[match["result"]] = op
        return op

    def _tile_operand(self, text: str) -> Operand:
        if text in self.tiles:
            return self.tiles[text]
        if text.startswith("%"):
            raise AscendError(f"no earlier line defines `{text}`.")
        operand = self.operand(text)
        if isinstance(operand, Tile | str):
            raise AscendError(f"`{text}` does not belong to the tile dialect.")
        return operand


class _MachineParser(_KernelParser[MachineOp]):
    def kernel(self) -> MachineKernel | PlacedKernel:
        heading = self.expect(rf"(machine|placed) kernel ({NAME})", "`DIALECT kernel NAME`")
        interface = self.interface(heading[2])
        packed = None
        if self.tensors.keys() >= {"constants", "workspace"}:
            packed = PackedArrays(self.tensors["constants"], self.tensors["workspace"])
        if heading[1] == "machine":
            parallel = self.parallel_axes()
            return MachineKernel(interface, self.prologue(), parallel, self.section("body"), packed)
        if not packed:
            raise AscendError("a placed kernel declares the arrays `constants` and `workspace`.")
        groups = int(self.expect(rf"groups ({COUNT})", "`groups COUNT`")[1])
        streamed = []
        while match := self.accept(rf"streamed ({'|'.join(map(re.escape, self.tensors))})"):
            streamed.append(self.tensors[match[1]])
        streams = self.section("cube"), self.section("vector")
        return PlacedKernel(interface, packed, groups, *streams, tuple(streamed))

    def leaf(self, source: Source) -> MachineOp:
        match = self.accept(rf"(?=(?:{'|'.join(CallKind)})\b){_OPERATION}")
        if not match:
            return self.instruction(source)
        kind = CallKind(match["name"])
        operands = [self.operand(word) for word in _words(match["operands"])]
        windows = tuple(x for x in operands if isinstance(x, Window))
        if len(windows) < len(operands):
            raise AscendError(f"`{kind}` takes only windows.")
        attributes = _attributes(match["attributes"])
        transposed = _transposed(attributes, len(windows) - 1)
        waits = "waits" in attributes
        signals = "signals" in attributes
        return CubeCall(kind, windows, transposed, waits, signals, source, _scale(attributes))


def _words(operands: str | None) -> list[str]:
    return [word.strip() for word in operands.split(",")] if operands else []


def _type_of_effect(operands: Sequence[Operand]) -> tuple[Shape, str]:
    """The type of what an effect writes: its first operand that has one."""
    typed = next((x for x in operands if isinstance(x, Op | Window)), barrier())
    return typed.shape, typed.dtype


def _attributes(text: str | None) -> dict[str, str]:
    """Reads `key=value key ...`."""
    pairs = (word.partition("=") for word in (text or "").split())
    return {key: value for key, _, value in pairs}


def _attribute(op: Op, name: str, given: Mapping[str, str]) -> Attribute | None:
    """Builds the attribute that an operation's kind declares."""

    def whole(key: str) -> int:
        if not re.fullmatch(COUNT, given.get(key, "")):
            raise AscendError(f"`{name}` needs a whole number for `{key}`.")
        return int(given[key])

    wanted = OP_SIGNATURES[op.kind].attribute
    if wanted is Along:
        return Along(whole("axis"))
    if wanted is Corner:
        return Corner(whole("row"), whole("column"))
    if wanted is Elements:
        return Elements(_elements(given.get("elements", ""), op.dtype, op.shape))
    if wanted is Transposed:
        return Transposed(_transposed(given, len(op.operands) - 1), _scale(given))
    if wanted is Scale and (factor := _scale(given)) is not None:
        return Scale(factor)
    if wanted is Pto:
        return Pto(name, given.get("mode"), whole("pitch") if "pitch" in given else None)
    if given:
        raise AscendError(f"`{name}` takes no attribute.")
    return None


def _scale(given: Mapping[str, str]) -> float | None:
    try:
        return float(given["scale"]) if "scale" in given else None
    except ValueError:
        raise AscendError("`scale` needs a number.") from None


def _transposed(given: Mapping[str, str], factors: int) -> tuple[bool, ...]:
    return tuple(letter == "T" for letter in given.get("transposed", "N" * factors))


def _elements(text: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        if text.startswith("base64:"):
            flat = np.frombuffer(b64decode(text.removeprefix("base64:")), NUMPY[dtype])
        else:
            flat = np.array([float(word) for word in _words(text)]).astype(NUMPY[dtype])
        return flat.reshape(shape)
    except ValueError:
        raise AscendError(f"expected {prod(shape)} elements of type {dtype}.") from None
