"""The Program: what the compiler produces, and all that its four consumers read.

Those are the checker, the runtime, the timing model and the exporter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import Source
from ascend_xla_backend.program.control import Body, For, Let
from ascend_xla_backend.program.dtypes import FLOATS, round_up, size_of
from ascend_xla_backend.program.memory import Tensor, Tile, Window
from ascend_xla_backend.program.scalars import Scalar, Variable, variable
from ascend_xla_backend.program.text import FORMAT_VERSION, format_program

BUFFERS = ("UB", "L1", "L0A", "L0B", "L0C")
BLOCK_BYTES = 32  # every row in the Unified Buffer starts on such a boundary
FRACTAL_BYTES = 512  # the cube's buffers hold 16 rows of 32 bytes at a time

GROUP = variable("group")  # which core group runs the stream
LANE = variable("lane")  # which of the group's two vector cores
CUBE_CYCLES = variable("cube")  # the two sums in a Program's `arithmetic`
VECTOR_CYCLES = variable("vector")

Interpret = Callable[[Sequence[np.ndarray]], list[np.ndarray]]  # from operands to results


def natural_pitch(columns: int, dtype: str) -> int:
    """Returns the fewest elements that a row can occupy in the Unified Buffer."""
    return round_up(columns, BLOCK_BYTES // size_of(dtype))


def fractal_side(dtype: str) -> int:
    """Returns the multiple to which both sides of a cube tile are padded.

    An integer result is padded as its operands are.
    """
    return 16 if dtype in FLOATS else 32


Operand = Tile | Window | Scalar | str  # text names a pipe or a mode


@dataclass(frozen=True)
class Instruction:
    """A PTO instruction. The table in `instructions.py` says which operands each one takes."""

    name: str
    operands: tuple[Operand, ...]
    source: Source | None = None

    @property
    def tiles(self) -> list[Tile]:
        """Those of its operands that are tiles, in order."""
        return [operand for operand in self.operands if isinstance(operand, Tile)]

    @property
    def window(self) -> Window:
        """The operand of a legal load or store that is in global memory."""
        [window] = (operand for operand in self.operands if isinstance(operand, Window))
        return window


@dataclass(frozen=True)
class Program:
    """One kernel launch on `groups` core groups. Each runs `cube` once and `vector` twice.

    `arithmetic` and `interpret` tell of the kernel that it came from. No core runs them.
    """

    name: str
    chip: Chip
    groups: int
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]  # one that is also an operand is updated in place
    constants: Tensor
    workspace: Tensor  # each group has its own
    cube: Body
    vector: Body
    # Scalar code that adds up the kernel's own arithmetic, in cycles at the peak rate of one core.
    arithmetic: Body = ()
    # Runs the kernel on Pallas's interpreter. The text form does not keep it.
    interpret: Interpret | None = field(default=None, compare=False)
    text_format: int = field(default=FORMAT_VERSION, compare=False)  # parsed text keeps its own

    @property
    def streams(self) -> dict[str, Body]:
        return {"cube": self.cube, "vector": self.vector}

    def __str__(self) -> str:
        """The text form, which `parse` reads back."""
        return format_program(self)

    def __repr__(self) -> str:
        return f"<Program {self.name} for the {self.chip.name}>"


def variable_set(statement: object) -> Variable | None:
    """Returns the variable that a statement sets, if it sets one."""
    if isinstance(statement, Instruction) and statement.name == "GETVALUE":
        target = statement.operands[0]
        return target if isinstance(target, Variable) else None
    if isinstance(statement, For):
        return statement.index
    return statement.target if isinstance(statement, Let) else None
