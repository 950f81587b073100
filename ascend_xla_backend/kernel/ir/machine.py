"""The machine dialect: the Program's instructions, and what the vector cores ask of the cube."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial

from ascend_xla_backend.errors import Source
from ascend_xla_backend.kernel.ir.gemm import Gemm
from ascend_xla_backend.program.control import Body, For, If, Let, Statement, While, walk
from ascend_xla_backend.program.memory import Tile, Window
from ascend_xla_backend.program.program import Instruction
from ascend_xla_backend.program.scalars import (
    AffineExpr,
    Scalar,
    Variable,
    substitute,
    substitute_scalar,
    variable,
)

JOB = variable("job")  # counts a core's trips round the loop over the grid's parallel steps


class CallKind(StrEnum):
    """What a call to the cube asks for."""

    GEMM = auto()
    BARRIER = auto()  # as in the tile dialect, a scheduling fence
    HANDSHAKE = auto()  # the signals alone, with no work


@dataclass(frozen=True)
class CubeCall:
    """Work for the cube, at the place where the vector cores ask for it."""

    kind: CallKind
    operands: tuple[Window, ...] = ()  # a gemm's result, and then its factors
    transposed: tuple[bool, ...] = ()  # for each factor
    waits: bool = False  # whether the cube first waits for the vector cores' signal
    signals: bool = False  # whether the cube signals when it is done
    source: Source | None = None
    scale: float | None = None  # by which the Fixpipe multiplies the result

    @property
    def gemm(self) -> Gemm:
        return Gemm.of(self.operands, self.transposed, self.scale)


MachineOp = Instruction | CubeCall


def has_cube_call(body: Body[MachineOp]) -> bool:
    return any(isinstance(statement, CubeCall) for statement in walk(body))


def has_instruction(body: Body[MachineOp]) -> bool:
    return any(isinstance(statement, Instruction) for statement in walk(body))


def map_operands(
    statement: Let | MachineOp,
    on_window: Callable[[Window], Window],
    on_scalar: Callable[[Scalar], Scalar] = lambda scalar: scalar,
) -> Let | MachineOp:
    """The statement with each of its windows and scalars changed."""

    def change(operand: Window | Scalar) -> Window | Scalar:
        return on_window(operand) if isinstance(operand, Window) else on_scalar(operand)

    if isinstance(statement, CubeCall):
        return replace(statement, operands=tuple(map(on_window, statement.operands)))
    if isinstance(statement, Let):
        operands = tuple(map(change, statement.operands))
        return Let(statement.target, statement.name, operands, statement.source)
    changed = tuple(x if isinstance(x, Tile | str) else change(x) for x in statement.operands)
    return Instruction(statement.name, changed, statement.source)


def rename(body: Body[MachineOp], replacements: Mapping[str, Scalar]) -> Body[MachineOp]:
    """Replaces variables, both where they are set and where they are read."""
    index = partial(substitute, replacements=replacements)
    scalar = partial(substitute_scalar, replacements=replacements)
    window = partial(Window.substituted, replacements=replacements)
    region = partial(rename, replacements=replacements)

    def renamed(item: Statement[MachineOp]) -> Statement[MachineOp]:
        if isinstance(item, For):
            counter = index(item.index)
            assert isinstance(counter, AffineExpr)
            return For(counter, index(item.start), index(item.stop), item.step, region(item.body))
        if isinstance(item, If):
            return If(index(item.condition), region(item.body), region(item.otherwise))
        if isinstance(item, While):
            return While(region(item.head), index(item.condition), region(item.body))
        if isinstance(item, Let):
            target = scalar(item.target)
            assert isinstance(target, Variable)
            item = replace(item, target=target)
        return map_operands(item, window, scalar)

    return tuple(map(renamed, body))
