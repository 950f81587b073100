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
from ling_jax.modules.base import Stream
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
    layout: Layout  # of one stage
    stage: int
    incoming_bytes: int  # of the stream that each rank has from the call before, if any
    follows_wait: bool  # the host had waited for a result since the call before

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
        self._stage_layout = layout.of_one_stage
        self._calls: list[_Call] = []
        self._has_waited = False

    def add(
        self, started: float, executable: ascend.Executable, arguments: PyTree, stage: int = 0
    ) -> None:
        """Notes a call on a pipeline stage, whose `arguments` follow the weights and the caches."""
        known = [x if isinstance(x, np.ndarray) else None for x in jax.tree.leaves(arguments)]
        incoming = jax.tree.leaves([x for x in arguments if isinstance(x, Stream)])
        size = sum(x.nbytes for x in incoming) // self._layout.dp
        self._calls.append(
            _Call(started, executable, known, self._stage_layout, stage, size, self._has_waited)
        )
        self._has_waited = False

    def wait(self) -> None:
        """Notes that the host reads a result, so the next call cannot overlap with earlier ones."""
        self._has_waited = True

    def time_ms(self, start: float, end: float) -> float:
        """Returns the modelled time of the calls between two readings of the engine's clock.

        Each stage runs its calls in order, and one that takes a stream waits for it to arrive.
        """
        calls = [call for call in self._calls if start <= call.started < end]
        durations = _mean_times_ms(calls)
        free_at = [0.0] * self._layout.pp
        host = previous_end = 0.0
        for call in calls:
            if call.follows_wait:
                host = max(free_at)
            ready = previous_end + self._hand_over_ms(call) if call.incoming_bytes else host
            previous_end = max(ready, free_at[call.stage]) + durations[call.executable]
            free_at[call.stage] = previous_end
        return max(free_at)

    def _hand_over_ms(self, call: _Call) -> float:
        """Returns the time in which each rank gets its stream from its peer in the stage before."""
        ranks = self._layout.stage_devices
        receivers = range(call.stage * ranks, (call.stage + 1) * ranks)
        pairs = tuple((receiver - ranks, receiver) for receiver in receivers)
        transfer = cost.Collective("permute", pairs, call.incoming_bytes)
        return cost.collective_us(transfer, self._layout.topology) / 1000


def _mean_times_ms(calls: list[_Call]) -> dict[ascend.Executable, float]:
    """Of many calls of one Executable, a few that are evenly spread stand for the rest."""
    by_executable = defaultdict(list)
    for call in calls:
        by_executable[call.executable].append(call)
    means = {}
    for executable, own in by_executable.items():
        count = min(len(own), MAX_SAMPLES)
        samples = (own[(2 * n + 1) * len(own) // (2 * count)] for n in range(count))
        means[executable] = fmean(call.time_ms for call in samples)
    return means
