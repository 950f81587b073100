"""Checks how the steps of an Executable use its buffers.

It follows the steps in order, and keeps the set of buffers that hold a value. Writing a temporary
takes every other that overlaps it out of that set. It shares no analysis with the buffer plan.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from ascend_xla_backend.checker.diagnostics import Diagnostic, Kind
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.steps import (
    ALIGNMENT,
    Branch,
    Buffer,
    Collective,
    Launch,
    Loop,
    Step,
    Steps,
    reads,
    walk,
    writes,
)

_Problem = tuple[Kind, str]
# For each buffer that has been written: None while it holds its value, or else what overwrote it.
_State = dict[Buffer, str | None]


def check_buffers(executable: Executable) -> list[Diagnostic]:
    """Lists the faults in an Executable's bindings and collectives, or else its hazards."""
    found = [Diagnostic(*problem) for problem in _check_declarations(executable)]
    for step in walk(executable.steps):
        source = step.source if isinstance(step, Launch | Collective) else None
        found += (Diagnostic(*problem, source) for problem in _check_step(step, executable))
    return found or _Hazards(executable).find()


def _name(step: Step) -> str:
    if isinstance(step, Launch):
        return step.program.name
    return step.kind if isinstance(step, Collective) else f"a {type(step).__name__.lower()}"


def _overlap(first: Buffer, second: Buffer) -> bool:
    if first.role != "temporary" or second.role != "temporary":
        return first is second
    end = min(first.offset + first.size, second.offset + second.size)
    return max(first.offset, second.offset) < end


def _check_declarations(executable: Executable) -> Iterator[_Problem]:
    if len(set(executable.arguments)) < len(executable.arguments):
        yield "illegal", "two arguments have the same buffer."
    arguments = set(executable.arguments)
    for buffer in executable.buffers:
        if (buffer.role in ("argument", "donated")) != (buffer in arguments):
            yield "illegal", f"{buffer}'s role is `{buffer.role}`, which `takes` contradicts."
        if buffer.offset % ALIGNMENT:
            yield "alignment", f"{buffer} must start on a multiple of {ALIGNMENT} bytes."
        if buffer.role == "rank" and (buffer.dtype, buffer.size) != ("i32", 4):
            yield "illegal", f"{buffer} holds the rank, so it must be one i32."
    for buffer in executable.results:
        if buffer.role == "temporary":
            yield "illegal", f"{buffer} is returned, but a temporary does not outlive the call."


def _check_step(step: Step, executable: Executable) -> Iterator[_Problem]:
    for buffer in writes(step):
        if buffer.role not in ("temporary", "result", "donated"):
            yield "illegal", f"{_name(step)} writes {buffer}, whose role is `{buffer.role}`."
    if isinstance(step, Launch):
        yield from _check_launch(step, executable)
    elif isinstance(step, Collective):
        yield from _check_collective(step, executable.ranks)
    elif isinstance(step, Branch) and not step.cases:
        yield "illegal", "a branch has no cases."
    elif (value := reads(step)[0]).size != size_of(value.dtype):
        yield "illegal", f"{value} controls {_name(step)}, so it must be one integer."


def _check_launch(launch: Launch, executable: Executable) -> Iterator[_Problem]:
    program = launch.program
    if program.chip != executable.chip:
        yield "illegal", f"{program.name} is for the {program.chip.name}."
    wanted = len(program.operands), len(program.results)
    if wanted != (len(launch.operands), len(launch.results)):
        yield "illegal", f"{program.name} has {wanted[0]} operands and {wanted[1]} results."
        return
    bindings = launch.bindings
    tensors = program.operands + program.results
    for tensor, buffer in zip(tensors, launch.operands + launch.results, strict=True):
        if buffer.size != tensor.size:
            sizes = f"{tensor.size} bytes, but {buffer} has {buffer.size}"
            yield "bounds", f"`{tensor.name}` of {program.name} has {sizes}."
        elif bindings[tensor] is not buffer:
            yield "illegal", f"{program.name} updates `{tensor.name}` in place, in one buffer."
    for (first, one), (second, other) in combinations(bindings.items(), 2):
        if (first in program.results or second in program.results) and _overlap(one, other):
            shared = f"`{first.name}` ({one}) and `{second.name}` ({other})"
            yield "race", f"{shared} overlap, and {program.name} writes one of them."


def _check_collective(step: Collective, ranks: int) -> Iterator[_Problem]:
    members = {len(group) for group in step.groups}
    if step.kind == "permute":
        ends = [set(end) for end in zip(*step.groups, strict=False)]
        are_distinct = all(len(end) == len(step.groups) and max(end) < ranks for end in ends)
        if members - {2} or not are_distinct:
            yield "deadlock", "a permute takes pairs of ranks, no two with one sender or receiver."
    elif len(members) != 1 or sorted(x for y in step.groups for x in y) != list(range(ranks)):
        yield "deadlock", f"the groups of {step.kind} must divide the {ranks} ranks evenly."
        return
    count = max(members, default=1)
    sent = step.operand.size * (count if step.kind == "all_gather" else 1)
    received = step.result.size * (count if step.kind == "reduce_scatter" else 1)
    unit = size_of(step.dtype) * (count if step.kind in ("reduce_scatter", "all_to_all") else 1)
    if sent != received or step.operand.size % unit:
        yield "bounds", f"{step.kind} cannot make {step.result} from {step.operand}."
    if _overlap(step.operand, step.result):
        yield "race", f"{step.kind} writes {step.result}, which overlaps {step.operand}."


class _Hazards:
    """Finds each read of a buffer that was never written, or that has been overwritten since."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._temporaries = [x for x in executable.buffers if x.role == "temporary" and x.size]
        self._starts = np.array([x.offset for x in self._temporaries], np.int64)
        self._ends = np.array([x.offset + x.size for x in self._temporaries], np.int64)
        self._found: dict[tuple[Step, Buffer], Diagnostic] = {}

    def find(self) -> list[Diagnostic]:
        executable = self._executable
        is_given = (
            x for x in executable.buffers if x.role not in ("temporary", "result") or not x.size
        )
        state = self._follow(executable.steps, dict.fromkeys(is_given))
        missing = (x for x in executable.results if x not in state)
        unwritten = (
            Diagnostic("unwritten", f"the result {x} may never be written.") for x in missing
        )
        return [*self._found.values(), *unwritten]

    def _follow(self, steps: Steps, state: _State) -> _State:
        """Returns the state after some steps. It may change the one that it is given."""
        for step in steps:
            if isinstance(step, Loop):
                state = self._follow_loop(step, state)
                continue
            self._read(step, state)
            if isinstance(step, Branch):
                state = _meet([self._follow(case, dict(state)) for case in step.cases])
            for buffer in writes(step):
                self._write(buffer, _name(step), state)
        return state

    def _follow_loop(self, loop: Loop, state: _State) -> _State:
        """Follows two iterations. What the first overwrites is all that any can."""
        exits = []
        for _ in range(2):
            state = self._follow(loop.head, state)
            self._read(loop, state)
            exits.append(dict(state))
            state = self._follow(loop.body, state)
        return _meet(exits)

    def _read(self, step: Step, state: _State) -> None:
        source = step.source if isinstance(step, Launch | Collective) else None
        for buffer in reads(step):
            if buffer not in state:
                message = f"{_name(step)} reads {buffer}, which may not have been written."
                self._found.setdefault((step, buffer), Diagnostic("uninitialised", message, source))
            elif culprit := state[buffer]:
                message = f"{_name(step)} reads {buffer} after {culprit} over it."
                self._found.setdefault((step, buffer), Diagnostic("race", message, source))

    def _write(self, buffer: Buffer, writer: str, state: _State) -> None:
        if buffer.role == "temporary" and buffer.size:
            overlaps = (self._starts < buffer.offset + buffer.size) & (self._ends > buffer.offset)
            for other in (self._temporaries[n] for n in np.flatnonzero(overlaps)):
                if other in state and not state[other]:
                    state[other] = f"{writer} wrote {buffer}"
        state[buffer] = None


def _meet(states: list[_State]) -> _State:
    """Returns what holds whichever of several ways was taken."""
    everywhere = (x for x in states[0] if all(x in state for state in states))
    return {x: next(filter(None, (state[x] for state in states)), None) for x in everywhere}
