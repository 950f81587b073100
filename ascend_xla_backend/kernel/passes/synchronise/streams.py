"""Orders a stream's pipes with flags and barriers, since the hardware tracks no hazards.

A segment ends with its core drained. But in a loop with no branch, flags reach from each turn to
the next instead, so that one turn's loads run beside the last turn's arithmetic and stores.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.variables import Body, substituted
from ascend_xla_backend.kernel.passes.place.core_placement import JOB
from ascend_xla_backend.kernel.passes.place.handshakes import by_exchange
from ascend_xla_backend.kernel.passes.synchronise.flags import (
    Flag,
    Synchroniser,
    as_instruction,
    footprint,
)
from ascend_xla_backend.kernel.passes.synchronise.hazards import NEVER
from ascend_xla_backend.program.control import Control, For, map_regions
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import variable_set
from ascend_xla_backend.program.scalars import name_of, names_in, variable


def synchronise(stream: Body, chip: Chip) -> Body:
    body: list[Any] = []
    for is_control, run in groupby(stream, _is_control):
        if not is_control:
            body += Synchroniser(chip).run(tuple(run))
        for item in run if is_control else ():
            is_straight = isinstance(item, For) and not any(map(_is_control, item.body))
            overlapped = is_straight and _LoopSynchroniser(chip, item).overlap()
            body += overlapped or [map_regions(item, lambda region: synchronise(region, chip))]
    return tuple(body)


def _is_control(item: Any) -> bool:
    return isinstance(item, Control) and not as_instruction(item)


class _OutOfFlags(Exception):
    pass


class _LoopSynchroniser(Synchroniser):
    """The previous turn's statements have negative times: their places, counted from its end.

    Half of the ids serve within a turn. The others are *carried*: set before the loop, then waited
    for and set again in each turn.
    """

    def __init__(self, chip: Chip, loop: For) -> None:
        super().__init__(chip)
        self.loop, self.items = loop, list(by_exchange(loop.body))
        self.place = -len(self.items)  # of the statement in hand
        self.pipes: dict[int, str] = {}  # by place
        self.carried: list[Flag] = []
        self.due: dict[int, list[tuple[Flag, int]]] = defaultdict(list)  # by place; with its wait
        self.first_sets: dict[Flag, int] = {}
        self.last_places: dict[Flag, int] = {}

    def overlap(self) -> Body | None:
        self._recall_previous_turn()
        try:
            for item in self.items:
                self.add(item)
                self.place += 1
                for flag, waited in self.due.pop(self.place - 1, ()):
                    self.wait(flag[1], waited, flag[0])  # it must be taken before it is set again
                    self.append(self.instruction("set_flag", *flag), flag[0])
            self.collect(len(self.on_cube))
            self._guard_first_sets()
        except _OutOfFlags:
            return None
        loop = For(self.loop.index, self.loop.start, self.loop.stop, self.loop.step, self.body())
        sets, waits = (
            [self.instruction(x, *f) for f in self.carried] for x in ("set_flag", "wait_flag")
        )
        return (
            *sets,
            loop,
            *waits,
            *[self.instruction("pipe_barrier", "ALL")] * bool(self.finished),
        )

    def _recall_previous_turn(self) -> None:
        loop = self.loop
        earlier = {x: variable(f"{x}'") for item in loop.body for x in names_in(variable_set(item))}
        earlier[name_of(loop.index)] = loop.index - loop.step  # type: ignore[assignment]

        def matters(x: Any) -> bool:  # parallel steps share nothing that they write, but scratch
            return not (loop.index == JOB and isinstance(x, Window) and x.tensor.role == "output")

        for place, item in enumerate(self.items, self.place):
            if found := footprint(item):
                self.pipes[place], touched = found
                moved = [(substituted(x, earlier), writes) for x, writes in touched if matters(x)]
                self.history.record(moved, self.pipes[place], place)

    def ids(self, producer: str, pipe: str) -> Sequence[Flag]:
        return [x for x in super().ids(producer, pipe) if x[2] < self.chip.pipe_flags // 2]

    def _spare(self, producer: str, pipe: str) -> list[Flag]:
        flags = (
            (producer, pipe, n) for n in range(self.chip.pipe_flags // 2, self.chip.pipe_flags)
        )
        if spare := [flag for flag in flags if flag not in self.carried]:
            return spare
        raise _OutOfFlags

    def use(self, flag: Flag, time: int) -> None:
        super().use(flag, time)
        self.first_sets.setdefault(flag, time)
        self.last_places[flag] = self.place

    def wait(self, producer: str, time: int, pipe: str) -> None:
        if time >= 0 or producer == pipe or self.clock(pipe).get(producer, NEVER) >= time:
            return super().wait(producer, time, pipe)
        spare = self._spare(producer, pipe)
        if len(spare) <= 2:  # this one must do for all that follow
            time = max(place for place, other in self.pipes.items() if other == producer)
        while producer != "V" and self.pipes.get(time + 1) == producer:
            time += 1
        self.carried.append(spare[0])
        self.clocks[pipe][producer] = time
        waited = self.append(self.instruction("wait_flag", *spare[0]), pipe)
        self.due[max(time, self.place)].append((spare[0], waited))

    def _guard_first_sets(self) -> None:
        """A turn may first set an id only once the previous turn's last wait for it is over."""
        guarded: dict[tuple[str, str], int] = {}
        for flag, time in sorted(self.first_sets.items(), key=lambda item: item[1]):
            (producer, pipe, _), last = flag, flag
            if self.finished[time].get(pipe, NEVER) >= self.last_places[flag]:
                continue
            if guarded.get((producer, pipe), NEVER) >= self.last_waits[flag]:
                continue
            spare = self._spare(pipe, producer)
            if len(spare) == 1:
                last = max(
                    (x for x in self.last_waits if x[:2] == flag[:2]),
                    key=self.last_waits.__getitem__,
                )
            self.carried.append(spare[0])
            guarded[producer, pipe] = self.last_waits[last]
            self.slots[time].insert(1, self.instruction("wait_flag", *spare[0]))
            self.slots[self.last_waits[last]].append(self.instruction("set_flag", *spare[0]))
