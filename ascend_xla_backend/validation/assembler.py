"""Assembles Programs by hand, flags and all, so that no change to the compiler can move them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.control import Body, For, If, Let, Statement
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.instructions import finishes_late, pipe_of
from ascend_xla_backend.program.memory import Role, Tensor, Window
from ascend_xla_backend.program.program import (
    GROUP,
    LANE,
    Instruction,
    Operand,
    Program,
    Tile,
    fractal_side,
    natural_pitch,
)
from ascend_xla_backend.program.scalars import AffineExpr, Index, variable

VECTOR_CORE = GROUP * 2 + LANE
MAX_HBMS = 16  # a source may reuse buffers that are kept apart here, so arrays may exceed HBM


class Core:
    """The stream of one kind of core. Its buffers are handed out back to back."""

    def __init__(self) -> None:
        self._body: list[Statement] = []
        self._primed: list[tuple[str, str, int]] = []
        self._tops: Counter[str] = Counter()
        self._flag_ids: Counter[tuple[str, str]] = Counter()
        self._variables = 0
        self._last_pipe: str | None = None  # set only inside `in_sequence`

    def tile(self, buffer: str, dtype: str, rows: int, columns: int, skip: int = 0) -> Tile:
        side = 1 if buffer == "UB" else fractal_side(dtype)
        pitch = round_up(natural_pitch(columns, dtype), side)
        tile = Tile(buffer, self._tops[buffer] + skip, dtype, rows, columns, pitch)
        self._tops[buffer] = tile.address + round_up(rows, side) * pitch * size_of(dtype)
        return tile

    def used(self, buffer: str) -> int:
        """Returns the bytes of a buffer that have been handed out."""
        return self._tops[buffer]

    def do(self, name: str, *operands: Operand) -> None:
        """Emits an instruction, and the barrier that follows one on V or a small matmul."""
        instruction = Instruction(name, operands)
        pipe = pipe_of(instruction)
        if self._last_pipe and name[0].isupper():
            if self._last_pipe not in (pipe, "ALL"):
                self.order(self._last_pipe, pipe)
            self._last_pipe = pipe
        self._body.append(instruction)
        if name[0].isupper() and (pipe == "V" or (pipe == "M" and finishes_late(instruction))):
            self.do("pipe_barrier", pipe)

    def let(self, name: str, *operands: Index) -> AffineExpr:
        self._body.append(Let(target := self._variable(), name, operands))
        return target

    def assign(self, target: AffineExpr, value: Index) -> None:
        self._body.append(Let(target, "copy", (value,)))

    def divide(self, value: Index, divisor: int) -> tuple[Index, Index]:
        return self.let("div", value, divisor), self.let("rem", value, divisor)

    # Control flow. Each generator runs its Python body once for each copy that it emits.

    def loop(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Index]:
        index = self._variable()
        with self._region() as body:
            yield index
        self._body.append(For(index, start, stop, step, tuple(body)))

    def unrolled(self, count: int, copies: int) -> Iterator[tuple[Index, int]]:
        """Yields each iteration's number, and its remainder by `copies` to choose a buffer."""
        whole = count - count % copies
        for first in self.loop(whole, step=copies) if whole else ():
            yield from ((first + copy, copy) for copy in range(copies))
        yield from ((whole + copy, copy) for copy in range(count % copies))

    @contextmanager
    def below(self, value: Index, limit: Index) -> Iterator[None]:
        condition = self.let("lt", value, limit)
        with self._region() as body:
            yield
        self._body.append(If(condition, tuple(body)))

    # Synchronisation.

    def order(self, earlier: str, later: str) -> None:
        """Holds up the pipe `later` until `earlier` has done all that it has been given."""
        self.do("set_flag", earlier, later, 0)
        self.do("wait_flag", earlier, later, 0)

    @contextmanager
    def in_sequence(self) -> Iterator[None]:
        """Straight-line code in which each pipe waits for the one before. It ends drained."""
        self._last_pipe = "ALL"
        yield
        self._last_pipe = None
        self.do("pipe_barrier", "ALL")

    def relay(self, *pipes: str) -> "Relay":
        flags = []
        for pair in zip((pipes[-1], *pipes), pipes, strict=False):
            self._flag_ids[pair] += 1
            flags.append((*pair, self._flag_ids[pair]))
        self._primed.append(flags[0])
        return Relay(self, tuple(flags))

    def finish(self) -> Body:
        sets, waits = (
            [Instruction(x, flag) for flag in self._primed] for x in ("set_flag", "wait_flag")
        )
        return (*sets, *self._body, *waits)

    def _variable(self) -> AffineExpr:
        self._variables += 1
        return variable(f"s{self._variables}")

    @contextmanager
    def _region(self) -> Iterator[list[Statement]]:
        outer = self._body
        self._body = []
        yield self._body
        self._body = outer


@dataclass(frozen=True)
class Relay:
    """The flags that pass a buffer round a ring of pipes, such as the writer and the reader."""

    core: Core
    flags: tuple[tuple[str, str, int], ...]

    def take(self, pipe: str) -> None:
        self.core.do("wait_flag", *next(flag for flag in self.flags if flag[1] == pipe))

    def give(self, pipe: str) -> None:
        self.core.do("set_flag", *next(flag for flag in self.flags if flag[0] == pipe))

    @contextmanager
    def on(self, pipe: str) -> Iterator[None]:
        self.take(pipe)
        yield
        self.give(pipe)


class Assembler:
    """Collects a Program's arrays and its two streams."""

    def __init__(self, name: str, chip: Chip, groups: int, workspace_bytes: int = 0) -> None:
        if not 1 <= groups <= chip.groups:
            raise AscendError(f"it needs {groups} core groups; the {chip.name} has {chip.groups}.")
        self.name = name
        self.chip = chip
        self.groups = groups
        self.cube = Core()
        self.vector = Core()
        self.workspace = Tensor("workspace", "workspace", "u8", (workspace_bytes,))
        self._operands: list[Tensor] = []
        self._results: list[Tensor] = []

    def operand(self, name: str, dtype: str, *shape: int) -> Tensor:
        self._operands.append(self._array(name, "input", dtype, shape))
        return self._operands[-1]

    def result(self, name: str, dtype: str, *shape: int, in_place: bool = False) -> Tensor:
        self._results.append(self._array(name, "output", dtype, shape))
        if in_place:
            self._operands.append(self._results[-1])
        return self._results[-1]

    def _array(self, name: str, role: Role, dtype: str, shape: tuple[int, ...]) -> Tensor:
        if (gib := prod(shape) * size_of(dtype) >> 30) > MAX_HBMS * self.chip.hbm_gib:
            raise AscendError(
                f"`{name}` takes {gib:,} GiB; the {self.chip.name} has {self.chip.hbm_gib} GiB."
            )
        return Tensor(name, role, dtype, shape)

    def scratch(self, byte: int, dtype: str, rows: int, columns: int) -> Window:
        """A dense matrix in the workspace."""
        return Window(self.workspace, dtype, byte // size_of(dtype), rows, columns, columns)

    def program(self) -> Program:
        constants = Tensor("constants", "constant", "u8", (0,), np.zeros(0, np.uint8))
        arrays = tuple(self._operands), tuple(self._results), constants, self.workspace
        streams = self.cube.finish(), self.vector.finish()
        return Program(self.name, self.chip, self.groups, *arrays, *streams)


def window(array: Tensor, row: Index, column: Index, shape: tuple[int, int]) -> Window:
    """A block of a two-dimensional array."""
    stride = array.shape[1]
    return Window(array, array.dtype, row * stride + column, *shape, stride)


def part(whole: Window, row: Index, column: Index, shape: tuple[int, int]) -> Window:
    """Returns a block of a window."""
    offset = whole.offset + row * whole.stride + column
    return replace(whole, offset=offset, rows=shape[0], columns=shape[1])


def transposed(tile: Tile) -> Tile:
    """The same bytes, read the other way round."""
    return replace(tile, rows=tile.columns, columns=tile.rows, transposed=not tile.transposed)


def rows_of(tile: Tile, first: int, rows: int = 1) -> Tile:
    """Returns some rows of a tile."""
    return replace(tile, address=tile.address + first * tile.pitch * size_of(tile.dtype), rows=rows)


def reshaped(tile: Tile, rows: int, columns: int) -> Tile:
    """A dense tile at the same address."""
    return replace(tile, rows=rows, columns=columns, pitch=columns)


def flat(tile: Tile) -> Tile:
    """A dense tile as one row."""
    return reshaped(tile, 1, tile.rows * tile.columns)


def require_multiple(name: str, value: int, factor: int) -> None:
    if factor < 1 or value % factor:
        raise AscendError(f"{name} is {value}, which is not a multiple of {factor}.")
