"""The steps of an Executable, and the buffers that they read and write."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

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
