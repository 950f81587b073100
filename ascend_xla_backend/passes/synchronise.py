"""Inserts the flags and barriers that order one core's pipes, and its exchanges with the cube.

The hardware tracks no hazards. Two instructions conflict if their byte ranges meet and one
writes. Each pipe has a vector clock of what it knows to be finished, so no flag repeats what
earlier flags imply. A segment ends with the core drained, so none depends on another.
"""

from collections import defaultdict, deque
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import Source
from ascend_xla_backend.ir.control import Body, map_segments
from ascend_xla_backend.ir.memory import Window
from ascend_xla_backend.ir.tiles import Op
from ascend_xla_backend.passes.place import OPERANDS_READY, RESULT_READY
from ascend_xla_backend.program.instructions import accesses, form_of
from ascend_xla_backend.program.program import Instruction, Tile

MAX_HISTORY = 256  # accesses to compare with; draining there keeps this pass linear
Clock = dict[str, int]  # for each pipe, the last of its instructions known to have finished
Access = tuple[Any, bool]  # a tile or a window, and whether it is written


def synchronise(stream: Body, chip: Chip) -> Body:
    return map_segments(stream, lambda segment: Synchroniser(chip).run(segment))


def _merge(into: Clock, other: Clock) -> None:
    into.update({pipe: time for pipe, time in other.items() if time > into.get(pipe, -1)})


def _space(region: Tile | Window) -> object:
    return region.buffer if isinstance(region, Tile) else region.tensor


def _covers(new: Tile | Window, old: Any) -> bool:
    if isinstance(new, Window):
        return bool(new == old)
    return bool(new.address <= old.address and old.end <= new.end)


class Synchroniser:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.slots: list[list[Any]] = []  # a statement, then the flags that it sets; by time
        self.clocks: dict[str, Clock] = defaultdict(dict)
        self.finished: dict[int, Clock] = {}  # what is known once the instruction at a time is
        self.history: dict[object, dict[tuple[Any, bool, str], int]] = defaultdict(dict)
        self.last_waits: dict[tuple[str, str, int], int] = {}
        self.on_cube: deque[tuple[list[Access], int]] = deque()

    def run(self, segment: Body) -> Body:
        for item in segment:
            if isinstance(item, Op):
                self._call_cube(item)
            elif isinstance(item, Instruction) and (form := form_of(item)):
                touched = accesses(item, form)
                self._collect(self._cube_conflicts(touched), item.source)
                self._record(touched, form.pipe, self._issue(item, form.pipe, touched))
            else:
                self.slots.append([item])
        if self.finished:
            last = self.slots[max(self.finished)][0].source
            self._collect(len(self.on_cube), last)
            self._drain(last)
        return tuple(statement for slot in self.slots for statement in slot)

    def _append(self, name: str, operands: tuple[Any, ...], source: Source | None) -> None:
        self.slots.append([Instruction(name, operands, source)])

    # Between cores

    def _call_cube(self, gemm: Op) -> None:
        """The signal stands for the cube's accesses, and waits for whatever they conflict with."""
        touched = [(window, number == 0) for number, window in enumerate(gemm.operands)]
        self._collect(len(self.on_cube) + 1 - self.chip.core_flag_depth, gemm.source)
        signal = Instruction("signal_core", ("MTE3", OPERANDS_READY), gemm.source)
        self.on_cube.append((touched, self._issue(signal, "MTE3", touched)))

    def _cube_conflicts(self, touched: list[Access]) -> int:
        """How many of the cube's outstanding matmuls must finish first."""
        windows = [(region, writes) for region, writes in touched if isinstance(region, Window)]
        conflicts = (
            count
            for count, (theirs, _) in enumerate(self.on_cube, 1)
            for region, writes in windows
            if any((writes or wrote) and region.may_overlap(other) for other, wrote in theirs)
        )
        return max(conflicts, default=0)

    def _collect(self, count: int, source: Source | None) -> None:
        for _ in range(count):
            self._append("wait_core", (RESULT_READY,), source)
            # The cube answered, so everything that the signal waited for has finished.
            _merge(self.clocks["S"], self.finished[self.on_cube.popleft()[1]])

    # Between pipes

    def _issue(self, instruction: Instruction, pipe: str, touched: list[Access]) -> int:
        if sum(map(len, self.history.values())) > MAX_HISTORY:
            self._drain(instruction.source)
        clock = self.clocks[pipe]
        _merge(clock, self.clocks["S"])  # the scalar unit issues everything, in order
        needed: Clock = {}
        for region, writes in touched:
            for (other, wrote, producer), time in self.history[_space(region)].items():
                if (
                    (writes or wrote)
                    and time > needed.get(producer, -1)
                    and region.may_overlap(other)
                ):
                    needed[producer] = time
        waits = []
        for producer, time in sorted(needed.items(), key=lambda item: -item[1]):
            if clock.get(producer, -1) < time:
                waits += self._wait(producer, time, pipe, instruction.source)
        time = len(self.slots)
        self.slots.append([instruction])
        self.last_waits.update(dict.fromkeys(waits, time))
        self.finished[time] = clock | {pipe: time}
        if pipe != "V":  # only vector instructions overlap with their own pipe's
            clock[pipe] = time
        return time

    def _wait(self, producer: str, time: int, pipe: str, source: Source | None) -> list[Any]:
        """Holds `pipe` until the instruction at `time` has finished. Returns any flag used."""
        known = self.finished[time]
        _merge(self.clocks[pipe], known)
        if producer == pipe:
            self.clocks[pipe][pipe] = len(self.slots) - 1
            self._append("pipe_barrier", (pipe,), source)
            return []
        first = int("S" in (producer, pipe))  # the PTO headers use id 0 with the scalar unit
        for flag in ((producer, pipe, number) for number in range(first, self.chip.pipe_flags)):
            if self.last_waits.get(flag, -1) <= known.get(pipe, -1):  # its last use is surely over
                self.slots[time].append(Instruction("set_flag", flag, self.slots[time][0].source))
                self._append("wait_flag", flag, source)
                return [flag]
        self._drain(source)
        return []

    def _drain(self, source: Source | None) -> None:
        everything = dict.fromkeys(self.clocks, len(self.slots))
        self._append("pipe_barrier", ("ALL",), source)
        for clock in self.clocks.values():
            clock.update(everything)
        self.history.clear()

    def _record(self, touched: list[Access], pipe: str, time: int) -> None:
        for region, writes in touched:
            if isinstance(region, Window) and region.tensor.read_only:
                continue
            history = self.history[_space(region)]
            if writes:  # whatever follows this write follows those too
                for key in [key for key in history if _covers(region, key[0])]:
                    del history[key]
            history[region, writes, pipe] = time
