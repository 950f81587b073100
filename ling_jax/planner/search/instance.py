"""How one instance of a candidate serves: quickly in a steady state, and by simulation."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from ling_jax.engine.scheduler import Plan, Work
from ling_jax.engine.sequence import Sequence
from ling_jax.planner.load import Load, engine_limits, steady_load
from ling_jax.planner.memory import Fit, cache_size, fit_memory
from ling_jax.planner.samples import (
    Grid,
    Sample,
    Samples,
    chosen_steps,
    passes_in,
    samples_from,
    take_samples,
)
from ling_jax.planner.search.candidates import Candidate, estimated_fit
from ling_jax.planner.search.roofline import estimated_cost
from ling_jax.planner.simulation import Clock, simulate
from ling_jax.planner.step_times import StepTime, StepTimes
from ling_jax.planner.traffic import LatencyLimits, Traffic

_ANY_SEQUENCE = Sequence([], 0, 0)


class Correction(NamedTuple):
    """The factors on estimated kernel times."""

    prefill: float = 1.0
    decode: float = 1.0


class Steady(NamedTuple):
    """The mean times of a closed loop in which every prompt delays the other clients' tokens."""

    clients: int
    first_token_ms: float
    token_ms: float
    requests_per_s: float

    def is_within(self, limits: LatencyLimits) -> bool:
        return self.token_ms <= limits.token_ms and self.first_token_ms <= limits.first_token_ms


@dataclass(frozen=True, eq=False)
class Instance:
    """A candidate with the times of its steps, which are estimates unless it `is_timed`."""

    candidate: Candidate
    traffic: Traffic
    samples: Samples
    memory: Fit
    is_timed: bool

    @classmethod
    def estimated(cls, candidate: Candidate, traffic: Traffic, factors: Correction) -> "Instance":
        deployment = candidate.deployment
        workload = candidate.workload
        grids = chosen_steps(deployment, workload, traffic)
        costs = {
            run: estimated_cost(deployment, run, factors[run.batch.is_decode])
            for run in set(passes_in(grids))
        }
        samples = samples_from(deployment, workload, grids, costs)
        return cls(candidate, traffic, samples, estimated_fit(deployment, workload), False)

    @classmethod
    def timed(cls, candidate: Candidate, traffic: Traffic) -> "Instance":
        samples = take_samples(candidate.deployment, candidate.workload, traffic)
        memory = fit_memory(candidate.deployment, candidate.workload)
        return cls(candidate, traffic, samples, memory, True)

    def correction(self) -> Correction:
        """Returns the factors that would have made this candidate's estimate right."""
        estimate = Instance.estimated(self.candidate, self.traffic, Correction()).samples
        return Correction(
            _kernel_ratio(self.samples.prefill, estimate.prefill),
            _kernel_ratio(self.samples.decode, estimate.decode),
        )

    @property
    def most_clients(self) -> int:
        return min(self.candidate.workload.concurrency, self.memory.max_concurrency)

    @cached_property
    def prefill_ms(self) -> float:
        """The time of one mean prompt on an idle replica, less what the prefix cache supplies."""
        prompt = math.ceil(self.traffic.mean_prompt)
        cached = min(prompt - 1, int(self.traffic.mean_reused))
        budget = self.candidate.workload.batched_tokens
        full, rest = divmod(prompt - cached, budget)
        chunks = (budget, cached + (full - 1) * budget // 2, full), (rest, prompt - rest, 1)
        return sum(
            1000 * count * self._times.step([Plan(prefill=[_work(start, length)])]).seconds
            for length, start, count in chunks
            if length and count
        )

    def steady(self, clients: int, prefills: bool = True) -> Steady:
        """With `prefills` off, another pool reads the prompts."""
        workload = self.candidate.workload
        replicas = self.candidate.layout.dp
        later_tokens = self.traffic.mean_output - 1
        step_ms = 0.0
        if later_tokens:
            rows = [_work(self.traffic.typical_context, 1)] * -(-clients // replicas)
            step_ms = 1000 * self._times.step([Plan(decode=rows)]).seconds
        prefill_ms = self.prefill_ms if prefills else 0.0
        waits = (clients - 1) / replicas * prefill_ms  # for the others' prompts
        first_ms = prefill_ms + self.candidate.deployment.stack.constants.request_us / 1000
        token_ms = step_ms / workload.tokens_per_step
        if later_tokens:
            token_ms += waits / later_tokens
        else:
            first_ms += waits
        rate = 1000 * clients / max(1e-3, first_ms + later_tokens * token_ms)
        return Steady(clients, first_ms, token_ms, rate)

    def busiest(self, limits: LatencyLimits, prefills: bool = True) -> Steady | None:
        """Returns the steady state with the most clients that keeps to the limits, if any does."""
        counts = range(1, self.most_clients + 1)
        most = bisect_right(
            counts, False, key=lambda n: not self.steady(n, prefills).is_within(limits)
        )
        return self.steady(most, prefills) if most else None

    def clients_at(self, requests_per_s: float, prefills: bool = True) -> int:
        """Returns the requests that it has in hand at a rate, up to all that fit."""
        counts = range(1, self.most_clients)
        return 1 + bisect_right(
            counts, False, key=lambda n: self.steady(n, prefills).requests_per_s >= requests_per_s
        )

    def simulate(self, traffic: Traffic, limits: LatencyLimits, prefills: bool = True) -> Load:
        """Serves its share of the traffic with the engine's scheduler."""
        deployment = self.candidate.deployment
        workload = self.candidate.serving(self.sequences_for(traffic))
        caching = traffic.shares_prefixes
        size = cache_size(deployment, self.candidate.workload, self.memory, caching)
        clock: Clock = self._times if prefills else _DecodeOnly(self._times)
        engine = engine_limits(workload, traffic, deployment.layout.dp)
        run = partial(
            simulate, clock=clock, size=size, limits=engine, acceptance=workload.acceptance
        )
        delay_s = deployment.stack.constants.request_us / 1e6 if prefills else 0.0
        return steady_load(run, traffic, limits, delay_s)

    def sequences_for(self, traffic: Traffic) -> int:
        """Returns the limit on running sequences that it would be launched with."""
        return max(1, min(traffic.clients or self.most_clients, self.most_clients))

    @cached_property
    def _times(self) -> StepTimes:
        deployment = self.candidate.deployment
        links = deployment.layout.topology, deployment.mode
        drafts = self.candidate.workload.drafts
        return StepTimes(self.samples, deployment.stack.constants, *links, drafts)


@dataclass(frozen=True)
class _DecodeOnly:
    """The clock of a decode pool, where a prompt's caches arrive beside the steps."""

    times: StepTimes

    def step(self, plans: list[Plan], growth: float = 0) -> StepTime:
        if any(plan.prefill for plan in plans) and not any(plan.decode for plan in plans):
            return StepTime(0, 1)
        return self.times.step([replace(plan, prefill=[]) for plan in plans], growth)


def _work(start: int, length: int) -> Work:
    return Work(_ANY_SEQUENCE, start, length)


def _kernel_ratio(timed: Grid[Sample], estimated: Grid[Sample]) -> float:
    def total_us(grid: Grid[Sample]) -> float:
        return sum(stage.kernels_us for sample in grid.by_tokens for stage in sample.stages)

    return total_us(timed) / total_us(estimated) if timed.by_tokens else 1.0
