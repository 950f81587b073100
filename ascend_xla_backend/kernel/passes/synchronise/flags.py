"""Inserts the flags and barriers that order one segment's pipes, and its exchanges with the cube.

Each pipe has a vector clock of what it knows to be finished, so no flag repeats what earlier flags
imply. Time is a statement's place in the output.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import Source
from ascend_xla_backend.kernel.ir.tiles import Op
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.kernel.passes.place.handshakes import (
    OPERANDS_READY,
    RESULT_READY,
    by_exchange,
)
from ascend_xla_backend.kernel.passes.synchronise.hazards import NEVER, Access, Clock, History
from ascend_xla_backend.program.control import If
from ascend_xla_backend.program.instructions import ALL_PIPES, accesses, form_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Instruction

Flag = tuple[str, str, int]  # the pipe that sets it, the pipe that waits, and its id


def as_instruction(item: Any) -> Instruction | None:
    """A choice between two instructions on the same operands is synchronised as one."""
    if isinstance(item, If) and len(item.body) == len(item.otherwise) == 1:
        [a], [b] = item.body, item.otherwise
        are_alike = all(isinstance(x, Instruction) for x in (a, b)) and a.operands == b.operands
        return a if are_alike and form_of(a) == form_of(b) else None
    return item if isinstance(item, Instruction) else None


def footprint(item: Any) -> tuple[str, list[Access]] | None:
    """A tile instruction's pipe, and what it touches."""
    instruction = as_instruction(item)
    form = instruction and form_of(instruction)
    return (form.pipe, accesses(instruction, form)) if instruction and form else None


def _merge(into: Clock, other: Clock) -> None:
    into.update({pipe: time for pipe, time in other.items() if time > into.get(pipe, NEVER)})


class Synchroniser:
    def __init__(self, chip: Chip) -> None:
        self.chip, self.history = chip, History(chip)
        self.slots: list[list[Any]] = []  # a statement, then the flags that it sets
        self.source: Source | None = None
        self.clocks: dict[str, Clock] = defaultdict(dict)
        self.finished: dict[int, Clock] = {}  # what is known once the statement at a time is
        self.last_waits: dict[Flag, int] = {}
        self.on_cube: deque[tuple[list[Access], int]] = deque()  # for each answer that is due

    def run(self, segment: Body) -> Body:
        """It ends with the core drained, so that no other segment depends on it."""
        for item in by_exchange(segment):
            self.add(item)
        self.collect(len(self.on_cube))
        if self.finished:
            self._drain()
        return self.body()

    def body(self) -> Body:
        return tuple(statement for slot in self.slots for statement in slot)

    def add(self, item: Any) -> None:
        if isinstance(item, list):
            self._call_cube(item)
        elif (instruction := as_instruction(item)) and (found := footprint(instruction)):
            (pipe, touched), self.source = found, instruction.source
            self.collect(self._cube_conflicts(touched))
            self.history.record(touched, pipe, self._issue(item, pipe, touched))
        else:
            self.slots.append([item])

    def instruction(self, name: str, *operands: Any) -> Instruction:
        return Instruction(name, operands, self.source)

    # Between cores

    def _call_cube(self, gemms: list[Op]) -> None:
        """The signal stands for the cube's accesses, and waits for whatever they conflict with."""
        self.source, answers = gemms[0].source, list[list[Access]]([[]])
        for gemm in gemms:
            answers[-1] += ((window, number == 0) for number, window in enumerate(gemm.operands))
            answers += [[]] * gemm.attribute.answers
        answers.pop()
        self.collect(len(self.on_cube) + len(answers) - self.chip.core_flag_depth)
        signal = self.instruction("signal_core", "MTE3", OPERANDS_READY)
        time = self._issue(signal, "MTE3", [x for touched in answers for x in touched])
        self.on_cube += ((touched, time) for touched in answers)

    def _cube_conflicts(self, touched: list[Access]) -> int:
        """How many of the cube's answers must come first."""
        windows = [(region, writes) for region, writes in touched if isinstance(region, Window)]
        conflicts = (
            count
            for count, (theirs, _) in enumerate(self.on_cube, 1)
            for region, writes in windows
            if any((writes or wrote) and region.may_overlap(other) for other, wrote in theirs)  # type: ignore[arg-type]
        )
        return max(conflicts, default=0)

    def collect(self, count: int) -> None:
        for _ in range(count):
            self.slots.append([self.instruction("wait_core", RESULT_READY)])
            # The cube answered, so everything that the signal waited for has finished.
            _merge(self.clocks["S"], self.finished[self.on_cube.popleft()[1]])

    # Between pipes

    def clock(self, pipe: str) -> Clock:
        _merge(self.clocks[pipe], self.clocks["S"])  # the scalar unit issues everything, in order
        return self.clocks[pipe]

    def append(self, statement: Any, pipe: str) -> int:
        time, clock = len(self.slots), self.clock(pipe)
        self.slots.append([statement])
        self.finished[time] = clock | {pipe: time}
        if pipe != "V":  # only vector instructions overlap with their own pipe's
            clock[pipe] = time
        return time

    def _issue(self, statement: Any, pipe: str, touched: list[Access]) -> int:
        needed = self.history.conflicts(touched, self.clock(pipe))
        for producer, time in sorted(needed.items(), key=lambda item: -item[1]):
            self.wait(producer, time, pipe)
        return self.append(statement, pipe)

    def wait(self, producer: str, time: int, pipe: str) -> None:
        """Holds `pipe` until the statement at `time` has finished."""
        if self.clock(pipe).get(producer, NEVER) >= time:
            return
        if producer == pipe:
            self.clocks[pipe][pipe] = len(self.slots)
            self.slots.append([self.instruction("pipe_barrier", pipe)])
        elif not self._signal(producer, time, pipe):
            # Every id may still be raised, so the producer first waits for one to be taken.
            taken = sorted(self.last_waits[flag] for flag in self.ids(producer, pipe))
            goes_on = any(self._signal(pipe, waited, producer) for waited in taken)
            if not (goes_on and self._signal(producer, len(self.slots) - 1, pipe)):
                self._drain()

    def ids(self, producer: str, pipe: str) -> Sequence[Flag]:
        first = int("S" in (producer, pipe))  # the PTO headers use id 0 with the scalar unit
        return [(producer, pipe, number) for number in range(first, self.chip.pipe_flags)]

    def _signal(self, producer: str, time: int, pipe: str) -> bool:
        """Sets a flag after `time` and waits for it now, if the last use of some id is over."""
        known = self.finished[time]
        flag = min(
            self.ids(producer, pipe), key=lambda x: self.last_waits.get(x, NEVER), default=None
        )
        if not flag or self.last_waits.get(flag, NEVER) > known.get(pipe, NEVER):
            return False
        self.use(flag, time)
        _merge(self.clocks[pipe], known)
        self.last_waits[flag] = self.append(self.instruction("wait_flag", *flag), pipe)
        return True

    def use(self, flag: Flag, time: int) -> None:
        self.slots[time].append(self.instruction("set_flag", *flag))

    def _drain(self) -> None:
        self.clocks["S"] = dict.fromkeys(ALL_PIPES, len(self.slots))
        self.slots.append([self.instruction("pipe_barrier", "ALL")])
