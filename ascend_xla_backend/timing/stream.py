"""Times an Executable's launches in order, on one L2 cache and at their buffers' addresses.

Unless it is told to be exact, it takes these short cuts, so that a whole model takes seconds:

- A layer repeats the times of an earlier one that has the same Programs and controlling values.
- Where few layers are equal, a launch repeats the time of an equal one in a large layer.
- A large launch repeats the time of an equal one, wherever that was.
- Of a long loop's iterations, a few that are evenly spread stand for the rest.
- A very long launch is extrapolated from its start (native/sampler.h).
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from ascend_xla_backend.checker.legality import require_legal
from ascend_xla_backend.program.dtypes import NUMPY, ceil_div
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.memo import once_per_program
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.steps import Buffer, Collective, Launch
from ascend_xla_backend.runtime.emulator.unrolling import Iterations, Run, Unrolled, runs_in
from ascend_xla_backend.timing.engine import (
    ADDRESS_SPACE,
    L2Cache,
    Placement,
    Simulation,
    SimulationResult,
)
from ascend_xla_backend.timing.roofline import Roofline, roofline_of

SAMPLE_EVENTS = 12_000_000  # of one launch, before its pace is measured over as many again
REGULAR_SAMPLE_EVENTS = 250_000  # the same, where no operand controls its addresses or branches
LARGE_LAUNCH_EVENTS = 100_000
LARGE_LAYER_EVENTS = 4_000_000
MAX_WHOLE_LOOP = 16  # iterations
SAMPLED_ITERATIONS = 8
MAX_KINDS_OF_LAYER = 20
MAX_SAMPLED_RANKS = 32  # by a model with more kinds of layer than that

CollectiveTime = Callable[[Collective], float]


@dataclass(frozen=True, eq=False)
class Simulated:
    """One simulation of a launch, which equal launches may share."""

    simulation: Simulation
    outcome: SimulationResult
    transient: frozenset[Tensor]

    @cached_property
    def time_us(self) -> float:
        clock_mhz = self.simulation.program.chip.clock_mhz
        return self.simulation.launch_us + self.outcome.cycles / clock_mhz

    @cached_property
    def roofline(self) -> Roofline:
        return roofline_of(self.simulation, self.outcome, self.transient)


@dataclass(frozen=True, eq=False)
class TimedStep:
    """One run of a launch or a collective, with its modelled time.

    Attributes:
        simulated: What the timing model found for a launch.
        is_repeated: Whether that was found for an equal launch, in another layer or iteration.
        is_drawn: Whether data that was drawn at random controls it, as routing does.
    """

    step: Launch | Collective
    time_us: float
    simulated: Simulated | None = None
    is_repeated: bool = False
    is_drawn: bool = False

    @property
    def program(self) -> Program:
        """A launch's Program."""
        assert isinstance(self.step, Launch)
        return self.step.program

    @property
    def name(self) -> str:
        """A launch's kernel, or a collective's kind."""
        return self.step.kind if isinstance(self.step, Collective) else self.program.name


class Stream:
    """The launches of one call on one rank. L2 starts empty."""

    def __init__(
        self, executable: Executable, rank: int, collective_us: CollectiveTime, exact: bool
    ) -> None:
        self._ranks = executable.ranks
        self._rank = rank
        self._collective_us = collective_us
        self._exact = exact
        self._l2_bytes = executable.chip.l2_mib * 2**20
        self._l2 = L2Cache(executable.chip)
        self._spaces: dict[Hashable, int] = {}
        self._events = 0
        self._large: dict[Hashable, Simulated] = {}

    def time(self, items: Unrolled) -> list[TimedStep]:
        """Times a call, a layer at a time.

        Where drawn data controls a layer, as routing does, the ranks' loads differ. Equal layers
        then take the ranks in turn, on the same draw, so that their total is that of the mean rank.
        A large layer evens out by itself, and has no memory of what L2 held before it.
        """
        layers = [list(group) for _, group in groupby(items, _layer_of)]
        kinds = [_kind(layer) for layer in layers]
        if len(set(kinds)) > MAX_KINDS_OF_LAYER and not self._exact:
            return self._time_unequal_layers(layers)
        timed: list[TimedStep] = []
        seen = Counter[Hashable]()
        large: set[Hashable] = set()
        known: dict[tuple[Hashable, int, bool], list[TimedStep]] = {}
        for layer, kind in zip(layers, kinds, strict=True):
            runs = list(runs_in(layer))
            number = 0 if kind in large else seen[kind]
            seen[kind] += 1
            turn = number % self._ranks if any(run.is_drawn for run in runs) else 0
            key = kind, turn, number == 0
            if key in known and not self._exact:
                timed += self._repeat(known[key], runs)
                continue
            before = self._events
            known[key] = self._time_items(layer, (self._rank + turn) % self._ranks)
            timed += known[key]
            if number == 0 and self._events - before > LARGE_LAYER_EVENTS:
                large.add(kind)
        return timed

    def _time_unequal_layers(self, layers: list[Unrolled]) -> list[TimedStep]:
        """Times layers that share most of their launches, but seldom all of them.

        What a large layer has simulated is repeated wherever it recurs. Small layers take the
        ranks in turn, whatever their kinds.
        """
        timed: list[TimedStep] = []
        known: dict[Hashable, list[TimedStep]] = {}
        turn = 0
        for layer in layers:
            rank = (self._rank + turn % MAX_SAMPLED_RANKS) % self._ranks
            before = self._events
            simulated = {}
            for item in layer:
                if (kind := _kind([item])) in known:
                    timed += self._repeat(known[kind], list(runs_in([item])))
                else:
                    simulated[kind] = self._time_items([item], rank)
                    timed += simulated[kind]
            if known or self._events - before > LARGE_LAYER_EVENTS:
                known |= simulated
            elif any(run.is_drawn for run in runs_in(layer)):
                turn += 1
        return timed

    def _time_items(self, items: Sequence[Run | Iterations], drawn_rank: int) -> list[TimedStep]:
        timed = []
        for item in items:
            if isinstance(item, Iterations):
                timed += self._time_loop(item.each, drawn_rank)
            elif isinstance(item.step, Collective):
                result = item.step.result
                self._l2.invalidate(self._address(result), result.size)
                timed.append(TimedStep(item.step, self._collective_us(item.step)))
            else:
                timed.append(self._time_launch(item, drawn_rank))
        return timed

    def _time_launch(self, run: Run, drawn_rank: int) -> TimedStep:
        """A large launch depends little on what L2 held before it, so it is simulated only once."""
        assert isinstance(run.step, Launch)
        rank = drawn_rank if run.is_drawn else self._rank
        key = _identity(run), rank
        known = self._large.get(key)
        simulated = known or self._simulate(run.step, run.scalars(rank))
        self._events += simulated.outcome.events
        if simulated.outcome.events > LARGE_LAUNCH_EVENTS and not self._exact:
            self._large[key] = simulated
        return TimedStep(run.step, simulated.time_us, simulated, bool(known), run.is_drawn)

    def _time_loop(self, iterations: list[Unrolled], drawn_rank: int) -> list[TimedStep]:
        """Times the first iteration, and the middle one of each stretch of the others."""
        is_whole = self._exact or len(iterations) <= MAX_WHOLE_LOOP
        stride = 1 if is_whole else ceil_div(len(iterations) - 1, SAMPLED_ITERATIONS)
        stretches = [iterations[:1]] if iterations else []
        stretches += (iterations[n : n + stride] for n in range(1, len(iterations), stride))
        timed = []
        for stretch in stretches:
            middle = stretch[len(stretch) // 2]
            sample = self._time_items(middle, drawn_rank)
            for iteration in stretch:
                runs = list(runs_in(iteration))
                if iteration is middle:
                    timed += sample
                elif [run.step for run in runs] == [x.step for x in sample]:
                    timed += self._repeat(sample, runs)
                else:  # it took other branches
                    timed += self._time_items(iteration, drawn_rank)
        return timed

    def _repeat(self, sample: list[TimedStep], runs: list[Run]) -> list[TimedStep]:
        return [
            TimedStep(run.step, self._collective_us(run.step))
            if isinstance(run.step, Collective)
            else replace(timed, step=run.step, is_repeated=True)
            for timed, run in zip(sample, runs, strict=True)
        ]

    def _simulate(self, launch: Launch, scalars: dict[Tensor, np.ndarray]) -> Simulated:
        program = launch.program
        constants = np.array(program.constants.data, NUMPY[program.constants.dtype], order="C")
        simulation = _simulation(program).with_values({program.constants: constants, **scalars})
        bindings = launch.bindings
        addresses = {tensor: self._address(buffer) for tensor, buffer in bindings.items()}
        addresses[program.workspace] = self._space("workspace")
        addresses[program.constants] = self._space(id(program))
        transient = frozenset(
            [program.workspace, *(x for x, buffer in bindings.items() if self._may_stay(buffer))]
        )
        sample_events = SAMPLE_EVENTS if scalars else REGULAR_SAMPLE_EVENTS
        outcome = simulation.run(
            placement=Placement(self._l2, addresses, transient),
            sample_events=0 if self._exact else sample_events,
        )
        return Simulated(simulation, outcome, transient)

    def _may_stay(self, buffer: Buffer) -> bool:
        """Whether a buffer may never reach HBM. Any other is charged for it as it is written."""
        return buffer.role == "temporary" and buffer.size <= self._l2_bytes

    def _address(self, buffer: Buffer) -> int:
        if buffer.role == "temporary":
            return self._space("arena") + buffer.offset
        return self._space(buffer)

    def _space(self, owner: Hashable) -> int:
        return self._spaces.setdefault(owner, (1 + len(self._spaces)) * ADDRESS_SPACE)


@once_per_program
def _simulation(program: Program) -> Simulation:
    require_legal(program)
    return Simulation(program, {})


def layer_of(step: Launch | Collective) -> str:
    """Returns a step's outermost named scope."""
    return step.scope.partition("/")[0]


def _layer_of(item: Run | Iterations) -> str:
    first = next(runs_in([item]), None)
    return layer_of(first.step) if first else ""


def _kind(items: Unrolled) -> Hashable:
    return tuple(map(_identity, runs_in(items)))


def _identity(run: Run) -> Hashable:
    """Returns what two runs have in common if they do the same work."""
    if isinstance(run.step, Collective):
        return run.step.kind, run.step.result.size
    return id(run.step.program), *run.controls.values()
