"""Scalar statements and structured control flow, shared by the compiler's IR and the Program.

A body is generic in its leaves: instructions in a Program, and tile operations before that.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeAlias

from typing_extensions import TypeVar

from ascend_xla_backend.errors import Source
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.scalars import AffineExpr, Index, Scalar, Variable, names_in

if TYPE_CHECKING:
    from ascend_xla_backend.program.program import Instruction


class OnCoreMatrix(Protocol):
    """A tile, with or without an address."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> str: ...


class Leaf(Protocol):
    """A statement with no region of its own."""

    @property
    def operands(self) -> tuple[OnCoreMatrix | Window | Scalar | str, ...]: ...

    @property
    def source(self) -> Source | None: ...


L = TypeVar("L", bound=Leaf, default="Instruction", covariant=True)
M = TypeVar("M", bound=Leaf, default="Instruction")


@dataclass(frozen=True)
class Let:
    """Sets a variable to the result of a scalar operation. `load` reads one element of a window.

    Only loop carries and branch results are set more than once, and those are read by `copy` alone.
    """

    target: Variable
    name: str  # `load`, or a key of `scalars.SIGNATURES`
    operands: tuple[Scalar | Window, ...]
    source: Source | None = None


@dataclass(frozen=True)
class For(Generic[L]):
    """Runs `body` for each `index` in `range(start, stop, step)`."""

    index: AffineExpr
    start: Index
    stop: Index
    step: int
    body: "Body[L]"


@dataclass(frozen=True)
class If(Generic[L]):
    """Runs `body` if `condition` is not zero, and `otherwise` if it is."""

    condition: Index
    body: "Body[L]"
    otherwise: "Body[L]" = ()


@dataclass(frozen=True)
class While(Generic[L]):
    """Runs `head`, then leaves unless `condition` holds, then runs `body`, and repeats."""

    head: "Body[L]"
    condition: Index
    body: "Body[L]"


Control = (For, If, While)  # for isinstance; `ControlFlow` is the type
ControlFlow: TypeAlias = For[L] | If[L] | While[L]
Statement: TypeAlias = Let | For[L] | If[L] | While[L] | L
Body: TypeAlias = tuple[Statement[L], ...]
BasicBlock: TypeAlias = tuple[Let | L, ...]


def regions(statement: Statement[M]) -> list[Body[M]]:
    """The bodies that are nested directly in a statement."""
    if not isinstance(statement, Control):
        return []
    if isinstance(statement, For):
        return [statement.body]
    if isinstance(statement, If):
        return [statement.body, statement.otherwise]
    return [statement.head, statement.body]


def map_regions(statement: ControlFlow[L], change: Callable[[Body[L]], Body[M]]) -> ControlFlow[M]:
    """The statement with each of its regions changed, in the order of `regions`."""
    if isinstance(statement, For):
        body = change(statement.body)
        return For(statement.index, statement.start, statement.stop, statement.step, body)
    if isinstance(statement, If):
        return If(statement.condition, change(statement.body), change(statement.otherwise))
    return While(change(statement.head), statement.condition, change(statement.body))


def walk(body: Body[M]) -> Iterator[Statement[M]]:
    """Yields every statement, in program order."""
    for statement in body:
        yield statement
        if isinstance(statement, Control):
            for region in regions(statement):
                yield from walk(region)


def blocks_and_control(body: Body[M]) -> Iterator[BasicBlock[M] | ControlFlow[M]]:
    """Yields a body's own basic blocks, and the control flow between them."""
    block: list[Let | M] = []
    for statement in body:
        if isinstance(statement, Control):
            if block:
                yield tuple(block)
            block = []
            yield statement
        else:
            block.append(statement)
    if block:
        yield tuple(block)


def basic_blocks(body: Body[M]) -> Iterator[BasicBlock[M]]:
    """Yields each longest run of statements with no control flow, in program order."""
    for run in blocks_and_control(body):
        if isinstance(run, tuple):
            yield run
        else:
            for region in regions(run):
                yield from basic_blocks(region)


def map_basic_blocks(body: Body[L], change: Callable[[BasicBlock[L]], Body[M]]) -> Body[M]:
    """The body with each basic block changed, in program order."""
    changed: list[Statement[M]] = []
    for run in blocks_and_control(body):
        if isinstance(run, tuple):
            changed += change(run)
        else:
            changed.append(map_regions(run, lambda region: map_basic_blocks(region, change)))
    return tuple(changed)


def operands_of(statement: Statement[Leaf]) -> tuple[OnCoreMatrix | Window | Scalar | str, ...]:
    """A leaf's operands, or the scalars that govern a loop or a branch."""
    if not isinstance(statement, Control):
        return statement.operands
    if isinstance(statement, For):
        return statement.index, statement.start, statement.stop
    return (statement.condition,)


def variables_read(statement: Statement[Leaf]) -> Iterator[str]:
    """Yields the variables that a statement names, leaving out its regions and a Let's target."""
    for operand in operands_of(statement):
        if isinstance(operand, Window):
            for part in (
                operand.offset,
                operand.valid_rows,
                operand.valid_columns,
                *operand.margins,
            ):
                yield from names_in(part)
        else:
            yield from names_in(operand)
