"""The time that steps would take on Ascend cards, by the timing model."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

import jax
import numpy as np

import ascend_xla_backend as ascend
from sharding import Layout, cost
from sharding.collectives import Group
from sharding.exchange import balanced_share
from sharding.topology import Mode

if TYPE_CHECKING:  # importing ling_jax does not load the backend
    from ascend_xla_backend.jax_types import PyTree
    from ascend_xla_backend.program.steps import Collective

MAX_SAMPLES = 4  # of the calls of one Executable, in one stretch of time
_KINDS: dict[str, cost.Kind] = {
    "all_reduce": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "permute": "permute",
}


def padded_bytes(collective: Collective) -> int:
    """Returns the bytes of a collective's larger buffer on one rank."""
    return max(collective.operand.size, collective.result.size)


def balanced(collective: Collective) -> cost.Collective:
    """Returns a collective at the size that it has when routing is balanced."""
    size = math.ceil(padded_bytes(collective) * balanced_share(collective.scope))
    return cost.Collective(_KINDS[collective.kind], collective.groups, size)


def profile_step(
    executable: ascend.Executable,
    arguments: PyTree,
    layout: Layout,
    exact: bool = False,
    mode: Mode | None = None,
) -> ascend.ExecutableProfile:
    """Profiles a step, with its collectives, on the rank that has the last piece of a prompt."""
    return ascend.profile(
        executable,
        arguments,
        rank=int(Group(layout, layout.degree_axes("sp")).members[0, -1]),
        collective_us=lambda step: cost.collective_us(balanced(step), layout.topology, mode),
        exact=exact,
    )


@dataclass(frozen=True, eq=False)
class _Call:
    started: float
    executable: ascend.Executable
    arguments: list[np.ndarray | None]  # those that came from the host, for every replica
    layout: Layout

    @cached_property
    def time_ms(self) -> float:
        """The time of the slowest replica."""
        return max(map(self._replica_us, range(self.layout.dp))) / 1000

    def _replica_us(self, replica: int) -> float:
        own = [x if x is None else np.split(x, self.layout.dp)[replica] for x in self.arguments]
        weights_and_caches = [None] * (len(self.executable.arguments) - len(own))
        profile = profile_step(self.executable, weights_and_caches + own, self.layout)
        return profile.time_us + profile.communication_us


class StepLog:
    """The Executables that a runner has called. None is timed until its time is asked for."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._calls: list[_Call] = []

    def add(self, started: float, executable: ascend.Executable, arguments: PyTree) -> None:
        """Notes a call, whose `arguments` follow the weights and the caches."""
        known = [x if isinstance(x, np.ndarray) else None for x in jax.tree.leaves(arguments)]
        self._calls.append(_Call(started, executable, known, self._layout))

    def time_ms(self, start: float, end: float) -> float:
        """Returns the modelled time of the calls between two readings of the engine's clock.

        Of many calls of one Executable, a few that are evenly spread stand for the rest.
        """
        by_executable = defaultdict(list)
        for call in self._calls:
            if start <= call.started < end:
                by_executable[call.executable].append(call)
        total = 0.0
        for calls in by_executable.values():
            count = min(len(calls), MAX_SAMPLES)
            samples = (calls[(2 * n + 1) * len(calls) // (2 * count)] for n in range(count))
            total += len(calls) * fmean(call.time_ms for call in samples)
        return total
