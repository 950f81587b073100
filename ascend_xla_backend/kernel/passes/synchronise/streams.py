"""Orders each stream's pipes with flags and barriers, since the hardware tracks no hazards.

A basic block ends with its core drained. But in a loop with no branch, flags reach from each
iteration to the next instead, so that one's loads run beside the last one's arithmetic and stores.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import PlacedKernel
from ascend_xla_backend.kernel.ir.machine import JOB, MachineOp
from ascend_xla_backend.kernel.passes.place.handshakes import group_handshakes
from ascend_xla_backend.kernel.passes.synchronise.flags import PipeFlag, Synchroniser, pipe_work
from ascend_xla_backend.kernel.passes.synchronise.hazards import NEVER, Access, Clock, merge
from ascend_xla_backend.program.control import (
    Body,
    Control,
    ControlFlow,
    For,
    Statement,
    map_regions,
)
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.memory import Tile, Window
from ascend_xla_backend.program.program import Instruction, Program, variable_set
from ascend_xla_backend.program.scalars import Index, name_of, names_in, variable


def synchronise(kernel: PlacedKernel, chip: Chip) -> Program:
    return Program(
        kernel.interface.name,
        chip,
        kernel.groups,
        kernel.interface.operands,
        kernel.interface.results,
        kernel.packed.constants,
        kernel.packed.workspace,
        _synchronise(kernel.cube, chip),
        _synchronise(kernel.vector, chip),
        kernel.interface.arithmetic,
        kernel.interface.interpret,
    )


def _synchronise(stream: Body[MachineOp], chip: Chip) -> Body[Instruction]:
    body: list[Statement[Instruction]] = []
    block: list[Statement[MachineOp]] = []
    for statement in stream:
        if isinstance(statement, Control) and _ends_block(statement):
            body += Synchroniser(chip).run(tuple(block))
            body += _synchronise_control(statement, chip)
            block = []
        else:
            block.append(statement)
    return (*body, *Synchroniser(chip).run(tuple(block)))


def _synchronise_control(statement: ControlFlow[MachineOp], chip: Chip) -> Body[Instruction]:
    if isinstance(statement, For) and not any(map(_ends_block, statement.body)):
        with suppress(_OutOfFlags):
            return _LoopSynchroniser(chip, statement).overlap()
    return (map_regions(statement, lambda region: _synchronise(region, chip)),)


def _ends_block(statement: Statement[MachineOp]) -> bool:
    return isinstance(statement, Control) and not pipe_work(statement)


def _trail(window: Window, previous: Window, loop: For[MachineOp]) -> Window:
    """Stretches a window of the previous iteration over all the iterations before that."""
    shift = window.offset - previous.offset
    if not isinstance(shift, int) or shift == 0:
        return previous
    length = loop.stop - loop.start
    trip_count = ceil_div(length, loop.step) if isinstance(length, int) else 2**31
    if window.rows > 1 and abs(shift) < window.stride:  # it moves along its rows, to their end
        trip_count = min(trip_count, window.stride // abs(shift))
    reach = max(trip_count - 2, 0) * abs(shift)
    trail = replace(previous, offset=previous.offset - reach) if shift > 0 else previous
    if window.stride and shift % window.stride == 0:
        return replace(trail, rows=window.rows + reach // window.stride)
    return replace(trail, columns=window.columns + reach)


class _OutOfFlags(Exception):
    """A loop needs more loop-carried flags than the chip has."""


class _LoopSynchroniser(Synchroniser):
    """Synchronises a loop with no branch, so that its iterations overlap.

    The previous iteration's statements have negative times: their places, counted from its end.
    Half of the flag ids serve within an iteration. The others are loop-carried: set before the
    loop, then waited for and set again in each iteration.
    """

    def __init__(self, chip: Chip, loop: For[MachineOp]) -> None:
        super().__init__(chip)
        self.loop = loop
        self.items = group_handshakes(loop.body)
        self.place = -len(self.items)  # of the statement in hand
        self.pipes: dict[int, str] = {}  # by place
        self.implied: dict[int, Clock] = {}  # by place: what is over when that statement is
        self.carried: list[PipeFlag] = []
        # By place: the carried flags to set after it, each with the time of its wait.
        self.due: dict[int, list[tuple[PipeFlag, int]]] = defaultdict(list)
        self.first_sets: dict[PipeFlag, int] = {}
        self.last_places: dict[PipeFlag, int] = {}

    def overlap(self) -> Body[Instruction]:
        self._record_previous_iteration()
        for item in self.items:
            self.add(item)
            self.place += 1
            for flag, waited in self.due.pop(self.place - 1, ()):
                self.wait(flag.consumer, waited, flag.producer)  # it is taken, then set again
                self.append(self.instruction("set_flag", *flag), flag.producer)
        self.wait_for_cube(len(self.awaited))
        self._guard_first_sets()
        sets = [self.instruction("set_flag", *flag) for flag in self.carried]
        loop = For(self.loop.index, self.loop.start, self.loop.stop, self.loop.step, self.body())
        waits = [self.instruction("wait_flag", *flag) for flag in self.carried]
        drain = [self.instruction("pipe_barrier", "ALL")] if self.finished else []
        return (*sets, loop, *waits, *drain)

    def _record_previous_iteration(self) -> None:
        loop = self.loop
        assigned = (name for statement in loop.body for name in names_in(variable_set(statement)))
        earlier: dict[str, Index] = {name: variable(f"{name}'") for name in assigned}
        earlier[name_of(loop.index)] = loop.index - loop.step
        known: dict[str, Clock] = defaultdict(dict)  # by pipe
        for place, item in enumerate(self.items, self.place):
            work = pipe_work(item)
            if not work:
                continue
            touched: list[Access] = []
            for region, writes in work.touched:
                if isinstance(region, Tile):
                    touched.append((region, writes))
                # Parallel steps share nothing that they write, except scratch.
                elif loop.index != JOB or region.tensor.role != "output":
                    touched.append((_trail(region, region.substituted(earlier), loop), writes))
            # It waited for all that it shares a tile with, so its end implies theirs.
            tiles = [access for access in touched if isinstance(access[0], Tile)]
            for time in self.history.conflicts(tiles, known[work.pipe]).values():
                merge(known[work.pipe], self.implied[time])
            known[work.pipe][work.pipe] = place
            self.implied[place] = dict(known[work.pipe])
            if not work.finishes_late:
                self.clocks[work.pipe][work.pipe] = place
            self.pipes[place] = work.pipe
            self.history.record(touched, work.pipe, place)

    def flags(self, producer: str, pipe: str) -> list[PipeFlag]:
        return [x for x in super().flags(producer, pipe) if x.id < self.chip.pipe_flags // 2]

    def _spare_carried_flags(self, producer: str, pipe: str) -> list[PipeFlag]:
        ids = range(self.chip.pipe_flags // 2, self.chip.pipe_flags)
        flags = (PipeFlag(producer, pipe, number) for number in ids)
        spare = [flag for flag in flags if flag not in self.carried]
        if not spare:
            raise _OutOfFlags
        return spare

    def set_flag(self, flag: PipeFlag, time: int) -> None:
        super().set_flag(flag, time)
        self.first_sets.setdefault(flag, time)
        self.last_places[flag] = self.place

    def wait(self, producer: str, time: int, pipe: str) -> None:
        if time >= 0 or producer == pipe or self.clock(pipe).get(producer, NEVER) >= time:
            return super().wait(producer, time, pipe)
        spare = self._spare_carried_flags(producer, pipe)
        if len(spare) <= 2:  # this one must do for all that follow
            time = max(place for place, other in self.pipes.items() if other == producer)
        while producer != "V" and self.pipes.get(time + 1) == producer:
            time += 1
        flag = spare[0]
        self.carried.append(flag)
        merge(self.clocks[pipe], self.implied[time])
        waited = self.append(self.instruction("wait_flag", *flag), pipe)
        self.due[max(time, self.place)].append((flag, waited))

    def _guard_first_sets(self) -> None:
        """Keeps an iteration from setting an id until the previous one's last wait for it ends."""
        guarded: dict[tuple[str, str], int] = {}
        for flag in sorted(self.first_sets, key=self.first_sets.__getitem__):
            time = self.first_sets[flag]
            pipes = flag.producer, flag.consumer
            if self.finished[time].get(flag.consumer, NEVER) >= self.last_places[flag]:
                continue
            if guarded.get(pipes, NEVER) >= self.last_waits[flag]:
                continue
            guard, *others = self._spare_carried_flags(flag.consumer, flag.producer)
            waited = self.last_waits[flag]
            if not others:  # this guard must do for every flag between the two pipes
                waits = self.last_waits.items()
                waited = max(at for x, at in waits if (x.producer, x.consumer) == pipes)
            self.carried.append(guard)
            guarded[pipes] = waited
            self.slots[time].insert(1, self.instruction("wait_flag", *guard))
            self.slots[waited].append(self.instruction("set_flag", *guard))
