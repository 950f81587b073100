"""Joins the Programs of several launches into one, much as a linker joins object files.

Each buffer becomes one tensor, however its members viewed it, so the checker sees every access to
it. Each member keeps its own variables, constants and workspace.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from ascend_xla_backend.graph.merging.placement import Placement, Seat
from ascend_xla_backend.kernel.passes.allocate.workspace import ALIGNMENT
from ascend_xla_backend.kernel.passes.place.handshakes import OPERANDS_READY, RESULT_READY
from ascend_xla_backend.program.control import Body, For, If, Let, Statement, While
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import (
    CUBE_CYCLES,
    GROUP,
    LANE,
    VECTOR_CYCLES,
    Instruction,
    Operand,
    Program,
)
from ascend_xla_backend.program.scalar_operands import scalar_operands
from ascend_xla_backend.program.scalars import (
    AffineExpr,
    FloatVariable,
    Index,
    name_of,
    substitute,
    variable,
)
from ascend_xla_backend.program.steps import Buffer, Launch

_DRAIN = Instruction("pipe_barrier", ("ALL",))
# A group's barrier, for cores that have drained. The cube waits for both vector cores, and then
# releases them. Flags count, and every member takes all that it sends, so their ids serve here too.
_BARRIER: dict[str, Body] = {
    "cube": (
        Instruction("wait_core", (OPERANDS_READY,)),
        Instruction("signal_core", ("FIX", RESULT_READY)),
    ),
    "vector": (
        Instruction("signal_core", ("MTE3", OPERANDS_READY)),
        Instruction("wait_core", (RESULT_READY,)),
    ),
}


class Interface(NamedTuple):
    """The buffers that some launches take together, each in the order of first use."""

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]


class _Location(NamedTuple):
    """Where one of a member's tensors lies in the merged Program: in `tensor`, from a byte."""

    tensor: Tensor
    start: int = 0


def interface_of(launches: Sequence[Launch]) -> Interface:
    """Returns the buffers that are read before any member has written them, and those written."""
    operands: dict[Buffer, None] = {}
    results: dict[Buffer, None] = {}
    for launch in launches:
        operands |= dict.fromkeys(x for x in launch.operands if x not in results)
        results |= dict.fromkeys(launch.results)
    return Interface(tuple(operands), tuple(results))


def link(launches: Sequence[Launch], placement: Placement, name: str) -> Program:
    """Returns one Program that does the work of the launches, on their `interface_of`."""
    programs = [launch.program for launch in launches]
    interface = interface_of(launches)
    tensors = _tensors(launches, interface)
    constants, constant_starts = _pack_constants(programs)
    workspace, workspace_starts = _pack_workspace(programs, placement)
    relocations = []
    for number, launch in enumerate(launches):
        locations = {x: _Location(tensors[buffer]) for x, buffer in launch.bindings.items()}
        locations[launch.program.constants] = _Location(constants, constant_starts[number])
        locations[launch.program.workspace] = _Location(workspace, workspace_starts[number])
        relocations.append(_Relocation(number, locations, {}))

    def stream(core: str) -> Body:
        parts = (_seated(x, core, programs, relocations, placement.groups) for x in placement.seats)
        return tuple(statement for part in parts for statement in part)

    sums = {name_of(x): x for x in (CUBE_CYCLES, VECTOR_CYCLES)}
    arithmetic = (
        statement
        for program, relocation in zip(programs, relocations, strict=True)
        for statement in replace(relocation, given=sums).body(program.arithmetic)
    )
    return Program(
        name,
        programs[0].chip,
        placement.groups,
        tuple(tensors[x] for x in interface.operands),
        tuple(tensors[x] for x in interface.results),
        constants,
        workspace,
        stream("cube"),
        stream("vector"),
        _summed(arithmetic),
    )


def _summed(arithmetic: Iterable[Statement]) -> Body:
    """Returns the members' counts of their arithmetic, with the sums set to zero only once."""
    zeros = [Let(total, "copy", (0,)) for total in (CUBE_CYCLES, VECTOR_CYCLES)]
    counts = [statement for statement in arithmetic if statement not in zeros]
    return (*zeros, *counts) if counts else ()


def _tensors(launches: Sequence[Launch], interface: Interface) -> dict[Buffer, Tensor]:
    """Gives each buffer a tensor. A window has its own type, so any member's view will do.

    The view of a member that reads scalars from it is preferred, with the values that it holds.
    """
    views: dict[Buffer, list[Tensor]] = {}
    scalars = {x for launch in launches for x in scalar_operands(launch.program)}
    for launch in launches:
        for tensor, buffer in launch.bindings.items():
            views.setdefault(buffer, []).append(tensor)
    names = {"constants", "workspace"}
    tensors = {}
    for buffer, own in views.items():
        view = max(own, key=lambda x: (x.data is not None, x in scalars))
        numbered = (f"{view.name}_{n}" if n > 1 else view.name for n in count(1))
        name = next(x for x in numbered if x not in names)
        names.add(name)
        if buffer in interface.results:
            tensors[buffer] = Tensor(name, "output", view.dtype, view.shape)
        else:
            tensors[buffer] = replace(view, name=name)
    return tensors


def _pack_constants(programs: Sequence[Program]) -> tuple[Tensor, list[int]]:
    """Returns one table, and where each member's starts in it. Equal tables share their bytes."""
    table = bytearray()
    seen: dict[bytes, int] = {}
    starts = []
    for program in programs:
        data = np.asarray(program.constants.data).tobytes()
        if data not in seen:
            seen[data] = len(table)
            table += data.ljust(round_up(len(data), ALIGNMENT), b"\0")
        starts.append(seen[data])
    values = np.frombuffer(bytes(table), np.uint8)
    return Tensor("constants", "constant", "u8", values.shape, values), starts


def _pack_workspace(programs: Sequence[Program], placement: Placement) -> tuple[Tensor, list[int]]:
    """Returns a group's workspace, and where each member's starts in it.

    The members on one group do not share bytes, since one core may be a member ahead of another.
    """
    used = [0] * placement.groups
    starts = [0] * len(programs)
    for seat in placement.seats:
        groups = [(seat.first_group + n) % placement.groups for n in range(seat.chain.groups)]
        for member, _ in seat.chain.links:
            starts[member] = max(used[group] for group in groups)
            for group in groups:
                used[group] = starts[member] + round_up(programs[member].workspace.size, ALIGNMENT)
    return Tensor("workspace", "workspace", "u8", (max(used),)), starts


def _seated(
    seat: Seat,
    core: str,
    programs: Sequence[Program],
    relocations: Sequence["_Relocation"],
    groups: int,
) -> Body:
    """Returns a chain's code for one kind of core, which the other groups skip."""
    chain = seat.chain
    tag = chain.links[0].member
    own_group = variable(f"seat{tag}")
    is_seated = variable(f"seated{tag}")
    locating: Body = ()
    group: Index = GROUP
    if seat.first_group:
        locating = (Let(own_group, "rem", (GROUP + (groups - seat.first_group), groups)),)
        group = own_group

    body: list[Statement] = []
    for member, waits in chain.links:
        program = programs[member]
        is_folded = program.groups > chain.groups
        folded_group = variable(f"group{member}")
        given = {
            name_of(GROUP): folded_group if is_folded else 0 if chain.groups == 1 else group,
            name_of(LANE): 1 - LANE if seat.swaps_lanes else LANE,
        }
        code = _drained(replace(relocations[member], given=given).body(program.streams[core]))
        if is_folded and code:
            # The next group's work takes over the workspace, which cube and vector cores share.
            between = _BARRIER[core] if program.cube and program.vector else ()
            code = (For(folded_group, 0, program.groups, 1, code + between),)
        body += _BARRIER[core] if waits else ()
        body += code
    if not body:
        return ()
    if chain.groups == groups:
        return (*locating, *body)
    return (*locating, Let(is_seated, "lt", (group, chain.groups)), If(is_seated, tuple(body)))


def _drained(stream: Body) -> Body:
    """Returns a stream that ends with all its pipes finished."""
    last = stream[-1] if stream else _DRAIN
    is_drained = isinstance(last, Instruction) and replace(last, source=None) == _DRAIN
    return stream if is_drained else (*stream, _DRAIN)


@dataclass(frozen=True)
class _Relocation:
    """Moves one member's code into the merged Program.

    Attributes:
        given: The variables that are set from outside. The rest get the member's number.
    """

    number: int
    locations: Mapping[Tensor, _Location]
    given: Mapping[str, Index]

    def body(self, body: Body) -> Body:
        return tuple(map(self.statement, body))

    def statement(self, x: Statement) -> Statement:
        if isinstance(x, Instruction):
            return Instruction(x.name, tuple(map(self.operand, x.operands)), x.source)
        if isinstance(x, Let):
            target = self.operand(x.target)
            operands = tuple(map(self.operand, x.operands))
            return Let(target, x.name, operands, x.source)  # type: ignore[arg-type]
        if isinstance(x, If):
            return If(self.index(x.condition), self.body(x.body), self.body(x.otherwise))
        if isinstance(x, While):
            return While(self.body(x.head), self.index(x.condition), self.body(x.body))
        counter = variable(self.name(name_of(x.index)))
        return For(counter, self.index(x.start), self.index(x.stop), x.step, self.body(x.body))

    def operand(self, x: Operand) -> Operand:
        if isinstance(x, Window):
            return self.window(x)
        if isinstance(x, FloatVariable):
            return FloatVariable(self.name(x.name))
        return self.index(x) if isinstance(x, AffineExpr) else x

    def window(self, x: Window) -> Window:
        tensor, start = self.locations[x.tensor]
        return Window(
            tensor,
            x.dtype,
            self.index(x.offset) + start // size_of(x.dtype),
            x.rows,
            x.columns,
            x.stride,
            None if x.valid_rows is None else self.index(x.valid_rows),
            None if x.valid_columns is None else self.index(x.valid_columns),
            tuple(map(self.index, x.margins)),
        )

    def index(self, x: Index) -> Index:
        if isinstance(x, int):
            return x
        renamed = AffineExpr(tuple(sorted((self.name(a), b) for a, b in x.terms)), x.constant)
        return (
            substitute(renamed, self.given) if any(a in self.given for a, _ in x.terms) else renamed
        )

    def name(self, name: str) -> str:
        return name if name in self.given else f"{name}_{self.number}"
