"""Chooses the launches that share a launch.

The steps are taken in order. Each launch joins the earliest of the last few bundles that follows
what it depends on, if that is estimated to be no slower than a launch of its own. This leaves the
most room for what depends on it. A second pass, from the end, then moves each launch back towards
its own place wherever that costs no more, so that results are not made long before they are used.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf

from ascend_xla_backend.graph.merging.indices import index_launches
from ascend_xla_backend.graph.merging.linking import interface_of, link
from ascend_xla_backend.graph.merging.placement import Member, Placement, place
from ascend_xla_backend.graph.merging.workload import Workload, workload_of
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.steps import (
    Branch,
    Buffer,
    Launch,
    Loop,
    Step,
    Steps,
    reads,
    walk,
    writes,
)

WINDOW = 8  # the most bundles that a launch may move ahead of
MAX_MEMBERS = 48
MAX_BYTES_BESIDE_INDICES = 2**26  # read by a launch that makes indices from data
# A launch whose work takes this many times its launch cost gains too little to be worth moving.
LONG = 50


def merge_launches(steps: Steps, written: Collection[Program] = ()) -> Steps:
    """Returns steps that give the same bytes in fewer launches. No two buffers may overlap.

    Launches of equal Programs, on buffers that are shared in the same way, give one Program.
    A launch is named for its costliest member, and for any of the `written` kernels, which are the
    user's own.
    """
    return _Merger(steps, set(map(id, written))).merged(steps)


@dataclass(eq=False)
class _Task:
    """A step, with all that it and the steps inside it touch.

    Attributes:
        workload: None for a step that must stay alone.
        controlling: The buffers that control its addresses or branches.
        home: The last bundle that there was when its turn came.
    """

    step: Step
    number: int
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]
    workload: Workload | None = None
    controlling: frozenset[Buffer] = frozenset()
    home: int = 0

    def conflicts_with(self, other: "_Task") -> bool:
        """Whether the two must keep their order."""
        return not (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )


_Bundle = list[_Task]  # the members of one launch in their first order, or any other step alone


@dataclass
class _Merger:
    """Merges the regions of one Executable. Its caches are keyed by the identity of Programs."""

    steps: Steps
    written: set[int]
    workloads: dict[int, Workload] = field(default_factory=dict)
    placements: dict[Hashable, Placement | None] = field(default_factory=dict)
    programs: dict[Hashable, Program] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.indices = index_launches(self.steps, self._controlling)

    def merged(self, steps: Steps) -> Steps:
        bundles: list[_Bundle] = []
        tasks = [self._task(step, number) for number, step in enumerate(steps)]
        for task in tasks:
            self._hoist(task, bundles)
        places = {task: number for number, bundle in enumerate(bundles) for task in bundle}
        for task in reversed(tasks):
            self._sink(task, places[task], bundles)
        return tuple(self._step(bundle) for bundle in bundles if bundle)

    # Choosing bundles

    def _hoist(self, task: _Task, bundles: list[_Bundle]) -> None:
        """Adds a task to the earliest bundle that is worth joining, or to a new one."""
        alone = self._cycles([task])
        reachable = list(_reachable(task, bundles, range(len(bundles))[: -WINDOW - 1 : -1]))
        for number in reversed(reachable if alone < inf else []):
            bundle = bundles[number]
            together = self._cycles([*bundle, task])
            if together < inf and together <= self._cycles(bundle) + alone:
                bundle.append(task)
                break
        else:
            bundles.append([task])
        task.home = len(bundles) - 1

    def _sink(self, task: _Task, place: int, bundles: list[_Bundle]) -> None:
        """Moves a task to the cheapest bundle between its own and its home, or the last of such."""
        others = [x for x in bundles[place] if x is not task]
        if any(x.number > task.number and x.conflicts_with(task) for x in others):
            return
        best = None
        least = self._cycles(bundles[place]) - self._cycles(others)
        for number in _reachable(task, bundles, range(place + 1, task.home + 1)):
            joined = sorted([*bundles[number], task], key=lambda x: x.number)
            together = self._cycles(joined)
            if together < inf and together - self._cycles(bundles[number]) <= least + 1:
                best = number, joined
                least = together - self._cycles(bundles[number])
        if best:
            bundles[place] = others
            bundles[best[0]] = best[1]

    def _cycles(self, bundle: _Bundle) -> float:
        """Returns a bundle's estimated time, which is infinite if it cannot be a merged launch."""
        if not bundle:
            return 0.0
        placement = self._placement(bundle)
        return placement.cycles if placement else inf

    def _placement(self, bundle: _Bundle) -> Placement | None:
        members = [
            Member(x.workload, frozenset(n for n in range(place) if bundle[n].conflicts_with(x)))
            for place, x in enumerate(bundle)
            if x.workload
        ]
        first = bundle[0].step
        if len(members) < len(bundle) or not self._keeps_addresses_known(bundle):
            return None
        assert isinstance(first, Launch)
        key = tuple((id(workload), follows) for workload, follows in members)
        if key not in self.placements:
            is_small = len(members) <= MAX_MEMBERS
            self.placements[key] = place(members, first.program.chip) if is_small else None
        return self.placements[key]

    def _keeps_addresses_known(self, bundle: _Bundle) -> bool:
        """Whether the checker and the timing model can still be given what controls addresses.

        They are given operands alone, and compute them without the weights.
        """
        controlling = frozenset().union(*(task.controlling for task in bundle))
        if not all(controlling.isdisjoint(task.writes) for task in bundle):
            return False
        if len(bundle) > 1 and any(task.step in self.indices.from_data for task in bundle):
            operands = frozenset().union(*(task.reads for task in bundle))
            if sum(x.size for x in operands) > MAX_BYTES_BESIDE_INDICES:
                return False
        return len({task.step in self.indices.exact for task in bundle}) == 1

    # Steps and tasks

    def _workload(self, program: Program) -> Workload:
        if id(program) not in self.workloads:
            self.workloads[id(program)] = workload_of(program)
        return self.workloads[id(program)]

    def _controlling(self, launch: Launch) -> frozenset[Buffer]:
        bindings = launch.bindings
        return frozenset(bindings[x] for x in self._workload(launch.program).controlling)

    def _task(self, step: Step, number: int) -> _Task:
        read = frozenset(x for inner in walk([step]) for x in reads(inner))
        written = frozenset(x for inner in walk([step]) for x in writes(inner))
        task = _Task(step, number, read, written)
        if isinstance(step, Launch):
            chip = step.program.chip
            workload = self._workload(step.program)
            launch_cycles = chip.speeds.time_to_launch(chip.groups) * chip.clock_mhz
            is_long = workload.is_bounded and workload.cycles > LONG * launch_cycles
            if not (is_long or workload.prints):
                task.workload = workload
                task.controlling = self._controlling(step)
        return task

    def _step(self, bundle: _Bundle) -> Step:
        if len(bundle) > 1:
            return self._launch(bundle)
        match step := bundle[0].step:
            case Loop():
                return Loop(self.merged(step.head), step.condition, self.merged(step.body))
            case Branch():
                return Branch(step.index, tuple(map(self.merged, step.cases)))
        return step

    def _launch(self, bundle: _Bundle) -> Launch:
        launches = [task.step for task in bundle if isinstance(task.step, Launch)]
        key = _pattern(launches)
        costliest = max(launches, key=lambda x: self._workload(x.program).cycles)
        written = tuple(x.program.name for x in launches if id(x.program) in self.written)
        if key not in self.programs:
            placement = self._placement(bundle)
            assert placement
            name = "__".join(dict.fromkeys([costliest.program.name, *written]))
            self.programs[key] = link(launches, placement, name)
        return Launch(
            self.programs[key], *interface_of(launches), costliest.scope, costliest.source, written
        )


def _reachable(task: _Task, bundles: Sequence[_Bundle], numbers: range) -> Iterator[int]:
    """Yields bundles' numbers, up to and including the first bundle that the task cannot pass."""
    for number in numbers:
        yield number
        if any(task.conflicts_with(other) for other in bundles[number]):
            return


def _pattern(launches: Sequence[Launch]) -> Hashable:
    """Returns a key that holds the launches' Programs, and which of their buffers are the same."""
    numbers: dict[Buffer, int] = {}
    return tuple(
        (id(x.program), *(numbers.setdefault(b, len(numbers)) for b in x.operands + x.results))
        for x in launches
    )
