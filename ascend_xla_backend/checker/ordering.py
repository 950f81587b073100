"""Derives the happens-before order of a core group from its flags and barriers alone.

Every pipe has a vector clock: how many statements of each pipe are known to have finished. The
pipes are advanced in one order that the flags allow, and the clocks speak for all such orders.

An instruction that finishes late is not known to be over even on its own pipe, until a barrier or
a round trip of flags says so. Any other finishes after all before it, and before the next starts.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.checker.ledger import Region
from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.instructions import ALL_PIPES
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Instruction, Operand

CORES = ("the cube core", "vector core 0", "vector core 1")
Clock = list[int]
Memory = Tensor | tuple[int, str]  # an array, or a core and one of its buffers


def pipe_number(core: int, pipe: str) -> int:
    """Numbers a pipe across a group's three cores."""
    return core * len(ALL_PIPES) + ALL_PIPES.index(pipe)


def describe_pipe(number: int) -> str:
    core, pipe = divmod(number, len(ALL_PIPES))
    return f"{ALL_PIPES[pipe]} of {CORES[core]}"


class Touch(NamedTuple):
    """Bytes that a statement reads or writes."""

    memory: Memory
    region: Region
    writes: bool


class Issued(NamedTuple):
    """A statement that a scalar unit has issued to a pipe, with its addresses resolved."""

    statement: Let | Instruction
    pipe: int
    accesses: list[Touch]
    finishes_late: bool


class _Flag:
    """A flag between pipes, or one direction of a flag between cores."""

    def __init__(self) -> None:
        self.raised: deque[tuple[Clock, Let | Instruction]] = deque()
        self.waits: deque[tuple[int, int]] = deque(maxlen=256)  # the pipe and time of the latest
        self.sets = self.taken = 0


class GroupOrdering:
    """Advances the three streams of one core group, and gathers their flag faults in `faults`.

    `on_access` is told of each access to memory, with its time and its pipe's clock. `on_drained`
    is told of each core whose pipes have all finished.
    """

    def __init__(
        self,
        streams: list[Iterator[Issued]],
        core_flag_depth: int,
        on_access: Callable[[Issued, int, Clock], None],
        on_drained: Callable[[int], None],
    ) -> None:
        pipes = len(CORES) * len(ALL_PIPES)
        self._streams = streams
        self._depth = core_flag_depth
        self._on_access = on_access
        self._on_drained = on_drained
        self._next = [next(stream, None) for stream in streams]
        self._clocks = [[0] * pipes for _ in range(pipes)]
        self._times = [0] * pipes
        self._last_issue: list[Clock | None] = [None] * pipes  # the latest that each has learnt
        self._queues: list[deque[tuple[Issued, Clock]]] = [deque() for _ in range(pipes)]
        self._flags: dict[tuple[Operand, ...], _Flag] = defaultdict(_Flag)
        self.faults: list[Diagnostic] = []

    def run(self) -> None:
        while any([self._advance(core) for core in range(len(CORES))]):  # noqa: C419
            pass
        stuck = [queue[0][0] for queue in self._queues if queue] + list(filter(None, self._next))
        if stuck:
            waits = (f"{describe_pipe(x.pipe)} at `{_spell(x.statement)}`" for x in stuck)
            message = f"deadlock, with {'; '.join(waits)}. Each wait needs a set or a signal."
            self.faults.append(Diagnostic("deadlock", message, stuck[0].statement.source))
            return
        for flag in self._flags.values():
            for _, statement in flag.raised:
                message = (
                    f"`{_spell(statement)}` is never waited for, and would leak to the next kernel."
                )
                self.faults.append(Diagnostic("flag", message, statement.source))

    def _advance(self, core: int) -> bool:
        """Issues as far as it can. Says whether anything moved."""
        scalar = pipe_number(core, "S")
        moved = False
        own = range(scalar + 1, scalar + len(ALL_PIPES))
        while True:
            while any([self._retire(pipe) for pipe in own if self._queues[pipe]]):  # noqa: C419
                moved = True
            issued = self._next[core]
            if issued is None or (issued.pipe == scalar and not self._execute(issued)):
                return moved
            if issued.pipe != scalar:
                self._queues[issued.pipe].append((issued, self._clocks[scalar]))
            self._next[core] = next(self._streams[core], None)
            moved = True

    def _retire(self, pipe: int) -> bool:
        issued, at_issue = self._queues[pipe][0]
        if at_issue is not self._last_issue[pipe]:
            self._learn(pipe, at_issue)
            self._last_issue[pipe] = at_issue
        if done := self._execute(issued):
            self._queues[pipe].popleft()
        return done

    def _learn(self, pipe: int, clock: Clock) -> None:
        """Merges a clock into a pipe's. Clocks are never changed in place, so can be shared."""
        self._clocks[pipe] = list(map(max, self._clocks[pipe], clock))

    def _finished(self, pipe: int) -> Clock:
        """Returns the clock that holds once all that `pipe` has been given is done."""
        clock = self._clocks[pipe].copy()
        clock[pipe] = self._times[pipe]
        return clock

    def _execute(self, issued: Issued) -> bool:
        statement, pipe, accesses, finishes_late = issued
        name = statement.name
        core = pipe // len(ALL_PIPES)
        partners = (1, 2) if core == 0 else (core,)
        if name == "set_flag":
            self._raise(self._flags[core, *statement.operands], 1, issued)
        elif name == "signal_core":
            for lane in partners:
                self._raise(
                    self._flags["cores", core == 0, lane, statement.operands[1]],
                    self._depth,
                    issued,
                )
        elif name == "wait_flag":
            return self._take([self._flags[core, *statement.operands]], pipe)
        elif name == "wait_core":
            return self._take(
                [self._flags["cores", core != 0, x, *statement.operands] for x in partners], pipe
            )
        elif name == "pipe_barrier":
            return self._barrier(core, pipe, statement.operands == ("ALL",))
        elif accesses:
            self._times[pipe] += 1
            self._on_access(issued, self._times[pipe], self._clocks[pipe])
            if not finishes_late:
                self._clocks[pipe] = self._finished(pipe)
        return True

    def _barrier(self, core: int, pipe: int, drains_all: bool) -> bool:
        pipes = range(pipe, pipe + len(ALL_PIPES)) if drains_all else [pipe]
        if drains_all and any(self._queues[other] for other in pipes):
            return False
        for other in pipes:
            self._learn(pipe, self._finished(other))
        if drains_all:
            self._on_drained(core)
        return True

    def _raise(self, flag: _Flag, depth: int, issued: Issued) -> None:
        """Sets a flag that holds `depth` sets. If it was full, a wait must be known to be over."""
        clock = self._finished(issued.pipe)
        flag.sets = flag.sets + 1
        if flag.sets > depth:
            spare = flag.taken - (flag.sets - depth)
            if spare < 0 or flag.waits[-1 - spare][1] > clock[flag.waits[-1 - spare][0]]:
                held = "still be raised" if depth == 1 else f"already hold {depth} signals"
                message = f"at `{_spell(issued.statement)}` the flag may {held}. Wait for it first."
                self.faults.append(Diagnostic("flag", message, issued.statement.source))
        flag.raised.append((clock, issued.statement))

    def _take(self, flags: list[_Flag], pipe: int) -> bool:
        if not all(flag.raised for flag in flags):
            return False
        self._times[pipe] += 1
        for flag in flags:
            self._learn(pipe, flag.raised.popleft()[0])
            flag.taken += 1
            flag.waits.append((pipe, self._times[pipe]))
        if ALL_PIPES[pipe % len(ALL_PIPES)] == "S":  # all that it issues next follows this wait
            self._clocks[pipe] = self._finished(pipe)
        return True


def _spell(statement: Let | Instruction) -> str:
    return f"{statement.name} {', '.join(map(str, statement.operands))}"
