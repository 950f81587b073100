"""What the compiler produces, and all that the checker and the emulator read."""

from dataclasses import dataclass
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import Source
from ascend_xla_backend.program.control import Body, For, Let
from ascend_xla_backend.program.dtypes import FLOATS, round_up, size_of
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.scalars import AffineExpr, FloatVariable, variable

BUFFERS = ("UB", "L1", "L0A", "L0B", "L0C")
BLOCK_BYTES = 32  # every row in the Unified Buffer starts on such a boundary
FRACTAL_BYTES = 512  # the cube's buffers hold 16 rows of 32 bytes at a time

GROUP = variable("group")  # which core group runs the stream
LANE = variable("lane")  # which of the group's two vector cores


def natural_pitch(columns: int, dtype: str) -> int:
    """The least that a row in the Unified Buffer can take, in elements."""
    return round_up(columns, BLOCK_BYTES // size_of(dtype))


def fractal_side(dtype: str) -> int:
    """A cube tile is whole fractals either way round. An integer result matches its operands."""
    return 16 if dtype in FLOATS else 32


@dataclass(frozen=True)
class Tile:
    """A matrix in an on-core buffer. Rows lie `pitch` elements apart, or columns if transposed."""

    buffer: str
    address: int
    dtype: str
    rows: int
    columns: int
    pitch: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def end(self) -> int:
        lines, length = self.shape[::-1] if self.transposed else self.shape
        return self.address + ((lines - 1) * self.pitch + length) * size_of(self.dtype)

    def may_overlap(self, other: "Tile") -> bool:
        return self.buffer == other.buffer and self.address < other.end and other.address < self.end


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple[Any, ...]  # tiles, windows, scalars and words, as its table entry says
    source: Source | None = None


@dataclass(frozen=True)
class Program:
    """One kernel launch on `groups` core groups. Each runs `cube` once and `vector` twice."""

    name: str
    chip: Chip
    groups: int
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]  # one that is also an operand is updated in place
    constants: Tensor
    workspace: Tensor  # each group has its own
    cube: Body
    vector: Body

    @property
    def streams(self) -> dict[str, Body]:
        return {"cube": self.cube, "vector": self.vector}

    def __str__(self) -> str:
        """The text form, which `parse` reads back."""
        from ascend_xla_backend.program.text import format_program

        return format_program(self)

    def __repr__(self) -> str:
        return f"<Program {self.name} for the {self.chip.name}>"


def variable_set(statement: object) -> AffineExpr | FloatVariable | None:
    if isinstance(statement, Instruction):
        return statement.operands[0] if statement.name == "GETVALUE" else None
    if isinstance(statement, For):
        return statement.index
    return statement.target if isinstance(statement, Let) else None
