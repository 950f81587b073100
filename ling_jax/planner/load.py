"""What the users of a deployment would see under some traffic."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ling_jax.engine.limits import Limits
from ling_jax.modules.cache import CacheSize
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.samples import Samples
from ling_jax.planner.simulation import Outcome, Run, simulate
from ling_jax.planner.step_times import StepTimes
from ling_jax.planner.traffic import ATTAINMENT, NO_LIMITS, LatencyLimits, Traffic, poisson

_MOST_UNSTARTED = 0.05  # of the arrivals when the last one comes, if the queue is not growing
_STEADY_REPLIES = 8  # the length of a run, in times that a reply takes
_MOST_STEADY_REQUESTS = 20_000


@dataclass(frozen=True)
class Summary:
    """The mean and percentiles of a time, over requests."""

    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Summary":
        """No values at all give zeros."""
        values = values if len(values) else np.zeros(1)
        return cls(float(values.mean()), *np.percentile(values, [50, 90, 99]).tolist())


@dataclass(frozen=True)
class Load:
    """The result of a simulation. The names are the keys of a plan's JSON.

    Attributes:
        ttft_ms: The time to the first token, with the wait in the queue.
        tpot_ms: The mean time between a request's later tokens, where it has any.
        concurrency: The mean number of requests that have arrived and not yet ended.
        within_limits: The share of requests.
        cached_share: The share of prompt tokens that the prefix cache supplied.
        bubble_share: The share of a step in which the mean pipeline stage waits.
        is_overloaded: Requests arrive faster than they are served, so waits grow without end.
    """

    requests: int
    ttft_ms: Summary
    tpot_ms: Summary
    latency_ms: Summary
    output_tokens_per_s: float
    requests_per_s: float
    concurrency: float
    within_limits: float
    preemptions: int
    cached_share: float
    bubble_share: float
    is_overloaded: bool

    def passes(self, attainment: float = ATTAINMENT) -> bool:
        return self.within_limits >= attainment and not self.is_overloaded


def serve(
    deployment: Deployment,
    workload: Workload,
    traffic: Traffic,
    samples: Samples,
    size: CacheSize,
    limits: LatencyLimits = NO_LIMITS,
) -> Load:
    """Simulates a deployment under traffic."""
    stack = deployment.stack.constants
    times = StepTimes(samples, stack, deployment.layout.topology, deployment.mode, workload.drafts)
    engine = engine_limits(workload, traffic, deployment.layout.dp)
    run = partial(simulate, clock=times, size=size, limits=engine, acceptance=workload.acceptance)
    return steady_load(run, traffic, limits, stack.request_us / 1e6)


def steady_load(
    run: Callable[[Traffic], Run], traffic: Traffic, limits: LatencyLimits, delay_s: float
) -> Load:
    """Runs an endless stream for several times as long as a reply takes, so that a queue shows."""
    load = summarise(run(traffic), traffic, limits, delay_s)
    if not traffic.is_endless or load.is_overloaded:
        return load
    repeats = math.ceil(_STEADY_REPLIES * load.concurrency / len(traffic.requests))
    repeats = min(repeats, _MOST_STEADY_REQUESTS // len(traffic.requests))
    if repeats <= 1:
        return load
    longer = poisson(traffic.requests * repeats, traffic.offered_rate, is_endless=True)
    return summarise(run(longer), longer, limits, delay_s)


def engine_limits(workload: Workload, traffic: Traffic, replicas: int) -> Limits:
    return Limits(
        max_model_len=workload.context,
        max_num_seqs=workload.concurrency,
        prefill_chunk=workload.batched_tokens,
        replicas=replicas,
        drafts=workload.drafts,
        prefix_caching=traffic.shares_prefixes,
    )


def summarise(
    run: Run, traffic: Traffic, limits: LatencyLimits = NO_LIMITS, delay_s: float = 0.0
) -> Load:
    """`delay_s` is what each request spends outside the engine before its first token."""
    outcomes = run.outcomes
    arrivals = np.array([x.arrival for x in outcomes])
    first_tokens = np.array([x.first_token for x in outcomes])
    ends = np.array([x.end for x in outcomes])
    later_tokens = np.array([x.request.output - 1 for x in outcomes])
    ttft_ms = 1000 * (first_tokens - arrivals + delay_s)
    tpot_ms = 1000 * (ends - first_tokens) / np.maximum(1, later_tokens)
    latency_s = ends - arrivals + delay_s
    unstarted = int((first_tokens > arrivals.max() + np.percentile(ttft_ms, 5) / 1000).sum())
    is_overloaded = not traffic.clients and unstarted > max(10, _MOST_UNSTARTED * len(outcomes))
    if traffic.clients:
        requests_per_s, tokens_per_s = _closed_loop_rates(outcomes, delay_s)
        concurrency = float(traffic.clients)
    else:
        duration = float(ends.max() - arrivals.min()) + delay_s
        if traffic.is_endless and not is_overloaded:  # its last replies would overlap later ones
            duration = len(outcomes) / traffic.offered_rate
        requests_per_s = len(outcomes) / duration
        tokens_per_s = float((later_tokens + 1).sum()) / duration
        concurrency = float(latency_s.sum()) / duration
    is_within = (ttft_ms <= limits.first_token_ms) & (tpot_ms <= limits.token_ms)
    return Load(
        requests=len(outcomes),
        ttft_ms=Summary.of(ttft_ms),
        tpot_ms=Summary.of(tpot_ms[later_tokens > 0]),
        latency_ms=Summary.of(1000 * latency_s),
        output_tokens_per_s=tokens_per_s,
        requests_per_s=requests_per_s,
        concurrency=concurrency,
        within_limits=float(is_within.mean()),
        preemptions=sum(x.preemptions for x in outcomes),
        cached_share=sum(x.cached_tokens for x in outcomes) / sum(traffic.prompts),
        bubble_share=max(0.0, run.bubble_share),
        is_overloaded=is_overloaded,
    )


def _closed_loop_rates(outcomes: Sequence[Outcome], delay_s: float) -> tuple[float, float]:
    """Returns the requests and tokens in a second, from each client's own start to its own end."""
    by_client = defaultdict(list)
    for outcome in outcomes:
        by_client[outcome.client].append(outcome)
    spans = [own[-1].end - own[0].arrival + len(own) * delay_s for own in by_client.values()]
    mean_span = sum(spans) / len(spans)
    return len(outcomes) / mean_span, sum(x.request.output for x in outcomes) / mean_span
