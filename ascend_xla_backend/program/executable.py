"""The Executable: all that one rank does in one call of a function.

It is a sequence of launches, collectives, loops and branches over buffers in global memory. As with
a Program, the checker, the runtimes, the timing model and the exporter read it and nothing earlier.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import Source
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Program

ALIGNMENT = 512  # of a temporary in the arena: one line of L2

# An argument belongs to the caller, and only a donated one may be written. A result is allocated
# for each call. A temporary lies in the arena. The `rank` buffer holds the rank's own number.
BufferRole = Literal["argument", "donated", "result", "temporary", "constant", "rank"]
CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute"]
Reduction = Literal["sum", "max", "min"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Bytes in global memory. A launch may view them in any type and shape of the same size.

    Attributes:
        offset: Where a temporary starts in the arena.
        data: A constant's values.
    """

    name: str
    role: BufferRole
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    data: np.ndarray | None = None

    @property
    def size(self) -> int:
        """Its bytes."""
        return prod(self.shape) * size_of(self.dtype)

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a Program, with a buffer for each of its operands and results.

    A result that the Program updates in place has the same buffer as its operand.

    Attributes:
        scope: The named scopes that it was traced in, outermost first, joined by slashes.
        kernels: If several kernels share the launch, the names of those that the user wrote.
    """

    program: Program
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    scope: str = ""
    source: Source | None = None
    kernels: tuple[str, ...] = ()

    @property
    def bindings(self) -> dict[Tensor, Buffer]:
        """The buffer behind each of the Program's tensors."""
        tensors = self.program.operands + self.program.results
        return dict(zip(tensors, self.operands + self.results, strict=True))


@dataclass(frozen=True, eq=False)
class Collective:
    """An exchange among the ranks of each group. It treats its buffers as flat arrays of `dtype`.

    `all_gather` joins the members' operands in their order. `reduce_scatter` and `all_to_all` cut
    an operand into equal parts, one for each member. For `permute`, each group is a sender and its
    receiver, and a rank that receives nothing gets zeros.
    """

    kind: CollectiveKind
    dtype: str
    groups: tuple[tuple[int, ...], ...]
    operand: Buffer
    result: Buffer
    reduction: Reduction = "sum"
    scope: str = ""
    source: Source | None = None


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `head`, and then `body` and `head` again for as long as `condition` is not zero."""

    head: "Steps"
    condition: Buffer
    body: "Steps"


@dataclass(frozen=True, eq=False)
class Branch:
    """Runs the one of its `cases` that the integer in `index` selects."""

    index: Buffer
    cases: tuple["Steps", ...]


Step = Launch | Collective | Loop | Branch
Steps = tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Executable:
    """A compiled function. Each of `ranks` ranks runs the same steps, on buffers of its own.

    Attributes:
        arguments, results: A buffer for each array that the function takes and returns. A result
            that took over a donated argument's memory is that argument's buffer.
    """

    name: str
    chip: Chip
    ranks: int
    arguments: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    steps: Steps

    @property
    def launches(self) -> list[Launch]:
        """Its launches in order. One in a loop or a branch is listed once."""
        return [step for step in walk(self.steps) if isinstance(step, Launch)]

    @property
    def programs(self) -> list[Program]:
        """The Program of each of its `launches`. Equal kernels share one object."""
        return [launch.program for launch in self.launches]

    @property
    def collectives(self) -> list[Collective]:
        """Its collectives in order."""
        return [step for step in walk(self.steps) if isinstance(step, Collective)]

    @property
    def buffers(self) -> list[Buffer]:
        """Every buffer, in the order of first use."""
        used = (x for step in walk(self.steps) for x in (*reads(step), *writes(step)))
        return list(dict.fromkeys((*self.arguments, *used, *self.results)))

    @property
    def arena_bytes(self) -> int:
        """The memory that the temporaries share."""
        return max((x.offset + x.size for x in self.buffers if x.role == "temporary"), default=0)

    @property
    def activation_bytes(self) -> int:
        """The memory that a call takes for its temporaries and its own results."""
        return self.arena_bytes + sum(x.size for x in set(self.results) if x.role == "result")

    @property
    def workspace_bytes(self) -> int:
        """The memory for hand-offs and spills inside a launch, which all launches share."""
        return max((x.groups * x.workspace.size for x in self.programs), default=0)

    def __str__(self) -> str:
        """The text form, which `parse_executable` reads back."""
        from ascend_xla_backend.program.executable_text import format_executable

        return format_executable(self)

    def __repr__(self) -> str:
        return f"<Executable {self.name} for the {self.chip.name}: {len(self.launches)} launches>"


def regions(step: Step) -> tuple[Steps, ...]:
    """Returns the sequences of steps that are nested in a step."""
    if isinstance(step, Loop):
        return step.head, step.body
    return step.cases if isinstance(step, Branch) else ()


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Yields every step at any depth, each before those inside it."""
    for step in steps:
        yield step
        for region in regions(step):
            yield from walk(region)


def reads(step: Step) -> tuple[Buffer, ...]:
    """Returns the buffers that a step itself reads, apart from the steps inside it."""
    match step:
        case Launch():
            return step.operands
        case Collective():
            return (step.operand,)
        case Loop():
            return (step.condition,)
        case Branch():
            return (step.index,)


def writes(step: Step) -> tuple[Buffer, ...]:
    """Returns the buffers that a step itself writes, apart from the steps inside it."""
    if isinstance(step, Launch):
        return step.results
    return (step.result,) if isinstance(step, Collective) else ()
