"""Inserts the flags and barriers that order one basic block's pipes, and its calls to the cube.

Each pipe has a vector clock of what it knows to be finished, so no flag repeats what earlier flags
imply. A pipe does not know that of its own instructions that finish late, until a barrier or a
round trip of flags tells it. Time is a statement's place in the output.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import Source
from ascend_xla_backend.kernel.ir.machine import CubeCall, MachineOp
from ascend_xla_backend.kernel.passes.place.handshakes import (
    OPERANDS_READY,
    RESULT_READY,
    Grouped,
    Handshake,
    group_handshakes,
)
from ascend_xla_backend.kernel.passes.synchronise.hazards import (
    NEVER,
    Access,
    AccessHistory,
    Clock,
    merge,
)
from ascend_xla_backend.program.control import Body, If, Let, Statement
from ascend_xla_backend.program.instructions import ALL_PIPES, accesses, finishes_late, form_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Instruction


class PipeFlag(NamedTuple):
    """An event between two pipes of one core."""

    producer: str  # the pipe that sets it
    consumer: str  # the pipe that waits for it
    id: int


class PipeWork(NamedTuple):
    """A statement that runs on one pipe, and the memory that it touches."""

    statement: Statement[Instruction]
    pipe: str
    touched: list[Access]
    finishes_late: bool
    source: Source | None


class _AwaitedSignal(NamedTuple):
    """A signal that the cube still owes, and the accesses that it will make before it."""

    touched: list[Access]
    requested: int  # the time of the vector core's own signal


def pipe_work(item: Grouped | CubeCall) -> PipeWork | None:
    """Describes a tile instruction. A choice between two on the same operands counts as one."""
    statement: Statement[Instruction]
    if isinstance(item, Instruction):
        statement = instruction = item
    elif isinstance(item, If) and len(item.body) == len(item.otherwise) == 1:
        a, b = item.body + item.otherwise
        if not (isinstance(a, Instruction) and isinstance(b, Instruction)):
            return None
        if a.operands != b.operands or form_of(a) != form_of(b):
            return None
        statement = If(item.condition, (a,), (b,))
        instruction = a
    else:
        return None
    form = form_of(instruction)
    if form is None:
        return None
    touched = accesses(instruction, form)
    return PipeWork(statement, form.pipe, touched, finishes_late(instruction), instruction.source)


class Synchroniser:
    """Copies statements to its output, with the waits that each needs before it."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.history = AccessHistory(chip)
        self.slots: list[list[Statement[Instruction]]] = []  # a statement, then the flags it sets
        self.source: Source | None = None
        self.clocks: dict[str, Clock] = defaultdict(dict)
        self.finished: dict[int, Clock] = {}  # what is known when the statement at a time ends
        self.last_waits: dict[PipeFlag, int] = {}
        self.awaited: deque[_AwaitedSignal] = deque()

    def run(self, block: Body[MachineOp]) -> Body[Instruction]:
        """Synchronises a block. It ends with the core drained, so that no other depends on it."""
        for item in group_handshakes(block):
            self.add(item)
        self.wait_for_cube(len(self.awaited))
        if self.finished:
            self._drain()
        return self.body()

    def body(self) -> Body[Instruction]:
        return tuple(statement for slot in self.slots for statement in slot)

    def add(self, item: Grouped) -> None:
        work = pipe_work(item)
        if work:
            self.source = work.source
            self.wait_for_cube(self._signals_needed(work.touched))
            needed = self.history.conflicts(work.touched, self.clock(work.pipe))
            self._wait_for_other_pipes(needed, work.pipe)
            self.wait(work.pipe, needed.get(work.pipe, NEVER), work.pipe)  # unless they imply it
            time = self.append(work.statement, work.pipe)
            if not work.finishes_late:
                self.clocks[work.pipe][work.pipe] = time
            self.history.record(work.touched, work.pipe, time)
        elif isinstance(item, list):
            self._call_cube(item)
        else:
            assert isinstance(item, Let | Instruction), "control flow ends a block"
            self.slots.append([item])

    def instruction(self, name: str, *operands: str | int) -> Instruction:
        return Instruction(name, operands, self.source)

    # Between cores

    def _call_cube(self, calls: Handshake) -> None:
        """Signals the cube. The signal stands for the cube's accesses, and waits as they would."""
        self.source = calls[0].source
        batches: list[list[Access]] = []  # one for each signal that the cube will send
        touched: list[Access] = []
        for call in calls:
            touched += [(window, number == 0) for number, window in enumerate(call.operands)]
            if call.signals:
                batches.append(touched)
                touched = []
        self.wait_for_cube(len(self.awaited) + len(batches) - self.chip.core_flag_depth)
        signal = self.instruction("signal_core", "MTE3", OPERANDS_READY)
        touched = [access for batch in batches for access in batch]
        # A signal follows all that its own pipe was given, so it needs no barrier.
        self._wait_for_other_pipes(self.history.conflicts(touched, self.clock("MTE3")), "MTE3")
        time = self.append(signal, "MTE3")
        self.awaited += (_AwaitedSignal(batch, time) for batch in batches)

    def _signals_needed(self, touched: list[Access]) -> int:
        """How many of the cube's signals must come before these accesses."""
        windows = [(region, writes) for region, writes in touched if isinstance(region, Window)]
        needed = 0
        for number, signal in enumerate(self.awaited, 1):
            if any(_conflicts(window, writes, signal.touched) for window, writes in windows):
                needed = number
        return needed

    def wait_for_cube(self, signals: int) -> None:
        for _ in range(signals):
            self.slots.append([self.instruction("wait_core", RESULT_READY)])
            # The cube has signalled, so everything that our own signal waited for has finished.
            merge(self.clocks["S"], self.finished[self.awaited.popleft().requested])

    # Between pipes

    def clock(self, pipe: str) -> Clock:
        merge(self.clocks[pipe], self.clocks["S"])  # the scalar unit issues everything, in order
        return self.clocks[pipe]

    def append(self, statement: Statement[Instruction], pipe: str) -> int:
        """Appends a statement that runs on `pipe`, and returns its time."""
        time = len(self.slots)
        clock = self.clock(pipe)
        self.slots.append([statement])
        self.finished[time] = clock | {pipe: time}
        if pipe == "S":  # all that it issues next follows this statement
            clock[pipe] = time
        return time

    def _wait_for_other_pipes(self, needed: Clock, pipe: str) -> None:
        for producer in sorted(needed, key=needed.__getitem__, reverse=True):
            if producer != pipe:
                self.wait(producer, needed[producer], pipe)

    def wait(self, producer: str, time: int, pipe: str) -> None:
        """Holds `pipe` until the statement at `time` has finished."""
        if self.clock(pipe).get(producer, NEVER) >= time:
            return
        if producer == pipe:
            self.clocks[pipe][pipe] = len(self.slots)
            self.slots.append([self.instruction("pipe_barrier", pipe)])
        elif not self._try_flag(producer, time, pipe):
            # Every id may still be raised, so the producer first waits for one to be taken.
            taken = sorted(self.last_waits[flag] for flag in self.flags(producer, pipe))
            is_freed = any(self._try_flag(pipe, waited, producer) for waited in taken)
            if not (is_freed and self._try_flag(producer, len(self.slots) - 1, pipe)):
                self._drain()

    def flags(self, producer: str, pipe: str) -> list[PipeFlag]:
        """The flags that may be used from one pipe to another."""
        first = int("S" in (producer, pipe))  # the PTO headers use id 0 with the scalar unit
        return [PipeFlag(producer, pipe, number) for number in range(first, self.chip.pipe_flags)]

    def _try_flag(self, producer: str, time: int, pipe: str) -> bool:
        """Sets a flag after `time` and waits for it now, if the last use of some id is over."""
        known = self.finished[time]
        flags = self.flags(producer, pipe)
        flag = min(flags, key=lambda x: self.last_waits.get(x, NEVER), default=None)
        if not flag or self.last_waits.get(flag, NEVER) > known.get(pipe, NEVER):
            return False
        self.set_flag(flag, time)
        merge(self.clocks[pipe], known)
        self.last_waits[flag] = self.append(self.instruction("wait_flag", *flag), pipe)
        return True

    def set_flag(self, flag: PipeFlag, time: int) -> None:
        self.slots[time].append(self.instruction("set_flag", *flag))

    def _drain(self) -> None:
        self.clocks["S"] = dict.fromkeys(ALL_PIPES, len(self.slots))
        self.slots.append([self.instruction("pipe_barrier", "ALL")])


def _conflicts(window: Window, writes: bool, others: list[Access]) -> bool:
    return any(
        (writes or wrote) and isinstance(other, Window) and window.may_overlap(other)
        for other, wrote in others
    )
