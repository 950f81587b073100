"""What the users of a deployment would see under some traffic."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ling_jax.engine.limits import Limits
from ling_jax.modules.cache import CacheSize
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.samples import Samples
from ling_jax.planner.simulation import Outcome, Run, simulate
from ling_jax.planner.step_times import StepTimes
from ling_jax.planner.traffic import ATTAINMENT, NO_LIMITS, LatencyLimits, Traffic

_MOST_UNSTARTED = 0.05  # of random arrivals when the last one comes, if the queue is not growing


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
        is_overloaded: Random arrivals come faster than they are served, so waits grow without end.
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
    run = simulate(traffic, times, size, engine, workload.acceptance)
    return summarise(run, traffic, limits, stack.request_us / 1e6)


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
    if traffic.clients:
        requests_per_s, tokens_per_s = _closed_loop_rates(outcomes, delay_s)
        concurrency = float(traffic.clients)
    else:
        duration = float(ends.max() - arrivals.min()) + delay_s
        requests_per_s = len(outcomes) / duration
        tokens_per_s = float((later_tokens + 1).sum()) / duration
        concurrency = float(latency_s.sum()) / duration
    is_within = (ttft_ms <= limits.first_token_ms) & (tpot_ms <= limits.token_ms)
    unstarted = int((first_tokens > arrivals.max()).sum())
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
        is_overloaded=bool(traffic.request_rate)
        and unstarted > max(10, _MOST_UNSTARTED * len(outcomes)),
    )


def _closed_loop_rates(outcomes: Sequence[Outcome], delay_s: float) -> tuple[float, float]:
    """Returns the requests and tokens in a second, from each client's own start to its own end."""
    by_client = defaultdict(list)
    for outcome in outcomes:
        by_client[outcome.client].append(outcome)
    spans = [own[-1].end - own[0].arrival + len(own) * delay_s for own in by_client.values()]
    mean_span = sum(spans) / len(spans)
    return len(outcomes) / mean_span, sum(x.request.output for x in outcomes) / mean_span
