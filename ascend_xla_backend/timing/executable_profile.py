"""An Executable's modelled time, and where it goes: by layer, by named scope and by kernel."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from ascend_xla_backend.errors import Source
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.runtime.emulator.unrolling import UnrolledCall, runs_in, unroll
from ascend_xla_backend.timing.executable_report import format_executable_profile
from ascend_xla_backend.timing.executable_trace import write_executable_trace
from ascend_xla_backend.timing.overlap import overlapped_us
from ascend_xla_backend.timing.profile import Profile
from ascend_xla_backend.timing.stream import CollectiveTime, Simulated, Stream, TimedStep, layer_of

_Key = TypeVar("_Key", bound=Hashable)


def profile_executable(
    executable: Executable,
    arguments: PyTree,
    rank: int,
    collective_us: CollectiveTime | None,
    exact: bool,
) -> "ExecutableProfile":
    """Models one call on one rank. The arguments are those of `ascend.profile`."""
    call = unroll(executable, arguments, rank)
    steps = Stream(executable, rank, collective_us or (lambda _: 0.0), exact).time(call.items)
    return ExecutableProfile(executable, steps, _assumptions(executable, call, steps))


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a call's steps: a layer's, a named scope's, a kernel's, or all of them."""

    name: str
    steps: Sequence[TimedStep]

    @cached_property
    def _simulated(self) -> list[Simulated]:
        return [x.simulated for x in self.steps if x.simulated]

    @property
    def launches(self) -> int:
        """How many launches run, counting each iteration of a loop."""
        return len(self._simulated)

    @property
    def collectives(self) -> int:
        """How many collectives run."""
        return len(self.steps) - self.launches

    @property
    def time_us(self) -> float:
        """The time of the launches. It leaves out communication."""
        return sum(x.time_us for x in self._simulated)

    @property
    def launch_us(self) -> float:
        """The part of `time_us` that is the cost of launching."""
        return sum(x.simulation.launch_us for x in self._simulated)

    @property
    def communication_us(self) -> float:
        """The time of the collectives, if the profile was given a way to time them."""
        return sum(x.time_us for x in self.steps if not x.simulated)

    @property
    def roofline_us(self) -> float:
        """The sum of the launches' rooflines. A temporary that fits in L2 costs HBM nothing."""
        return sum(max(vars(x.roofline).values()) for x in self._simulated)

    @property
    def hbm_roofline_us(self) -> float:
        """The time of the bytes alone, at HBM's nominal rate."""
        return sum(x.roofline.hbm_us for x in self._simulated)

    @property
    def guesses(self) -> list[Source | None]:
        """The lines whose branches or addresses depend on values that were not known."""
        distinct = dict.fromkeys(self._simulated)
        lines = (line for x in distinct for line in x.simulation.guessed_lines(x.outcome))
        return list(dict.fromkeys(lines))

    def slowest_launch(self) -> Profile:
        """Profiles the longest launch alone, with L2 cold, to show what limits it."""
        return Profile(max(self._simulated, key=lambda x: x.time_us).simulation)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.launches} launches, {self.time_us:.1f} us modelled>"


class ExecutableProfile(Part):
    """The modelled time of one call of an Executable on one rank. `print` it for a report.

    Attributes:
        steps: Each launch and collective as it runs, with its time.
        assumptions: Sentences that say what was drawn, guessed or extrapolated.
    """

    def __init__(
        self, executable: Executable, steps: Sequence[TimedStep], assumptions: list[str]
    ) -> None:
        super().__init__(executable.name, steps)
        self.executable = executable
        self.assumptions = assumptions

    @cached_property
    def by_layer(self) -> list[Part]:
        """A part for each outermost named scope, in the order in which they run."""
        groups = _grouped(self.steps, lambda x: [layer_of(x.step)])
        return [Part(name, steps) for name, steps in groups.items()]

    @cached_property
    def by_scope(self) -> list[Part]:
        """A part for each named scope at any depth, each before those inside it.

        Scopes that differ only in a final number are one, such as `layer_*/moe`.
        """
        groups = _grouped(self.steps, lambda x: _enclosing(_unnumbered(x.step.scope)))
        order = {name: number for number, name in enumerate(groups)}
        names = sorted(groups, key=lambda name: [order[x] for x in _enclosing(name)])
        return [Part(name, groups[name]) for name in names]

    @cached_property
    def by_kernel(self) -> list[Part]:
        """A part for each distinct Program, the longest first."""
        launches = (x for x in self.steps if x.simulated)
        groups = _grouped(launches, lambda x: [id(x.program)])
        parts = (Part(steps[0].program.name, steps) for steps in groups.values())
        return sorted(parts, key=lambda part: -part.time_us)

    @cached_property
    def overlapped_us(self) -> float:
        """The time with communication, if collectives ran beside work that does not need them."""
        return overlapped_us(self.steps)

    def write_trace(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the steps, inside their named scopes, as JSON that Perfetto opens."""
        write_executable_trace(self.executable.chip, self.steps, Path(path), overwrite)

    def __str__(self) -> str:
        return format_executable_profile(self)


def _grouped(
    steps: Iterable[TimedStep], keys: Callable[[TimedStep], Iterable[_Key]]
) -> dict[_Key, list[TimedStep]]:
    groups = defaultdict(list)
    for step in steps:
        for key in keys(step):
            groups[key].append(step)
    return groups


def _unnumbered(scope: str) -> str:
    return re.sub(r"(?<=_)\d+(?=/|$)", "*", scope)


def _enclosing(scope: str) -> list[str]:
    """Returns `a`, `a/b` and `a/b/c` for `a/b/c`."""
    names = scope.split("/")
    return ["/".join(names[: depth + 1]) for depth in range(len(names))]


def _assumptions(executable: Executable, call: UnrolledCall, steps: list[TimedStep]) -> list[str]:
    found = []
    if drawn := sum(run.is_drawn for run in runs_in(call.items)):
        found.append(
            f"Data controls the addresses or branches of {drawn:,} of the launches. It was drawn "
            "at random."
        )
        if executable.ranks > 1:
            found[-1] += " Equal layers take the ranks in turn, so their time is the mean rank's."
    if call.drawn:
        found.append(
            f"Data that was drawn at random decided {len(call.drawn):,} loops or branches."
        )
    if call.guessed:
        found.append(
            f"The conditions of {len(call.guessed):,} loops or branches are not known. Such a loop "
            "runs once, and such a branch takes its last case."
        )
    if guesses := Part("", steps).guesses:
        lines = ", ".join(str(source or "?") for source in guesses)
        found.append(
            f"Branches or addresses depend on values that are not known, at {lines}. There an `if` "
            "is entered, a loop runs once and a transfer misses L2. Give any integer arguments."
        )
    if repeated := sum(x.is_repeated for x in steps):
        found.append(f"{repeated:,} launches repeat the times of an equal layer or iteration.")
    if sampled := sum(x.simulated.outcome.scale > 1 for x in steps if x.simulated):
        found.append(f"{sampled:,} long launches are extrapolated from their starts.")
    return found
