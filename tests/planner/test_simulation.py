"""The simulated clock, on steps whose times are made up."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling_jax.engine.limits import Limits
from ling_jax.modules.cache import CacheSize
from ling_jax.planner import simulation
from ling_jax.planner.load import steady_load, summarise
from ling_jax.planner.routing import busiest_rank
from ling_jax.planner.simulation import simulate
from ling_jax.planner.step_times import StepTime
from ling_jax.planner.traffic import LatencyLimits, Request, Traffic, uniform


class Clock:
    """A decode pass takes a fixed time, and a prefill pass so much for each token."""

    def __init__(self, decode_s=0.01, token_s=1e-4):
        self.decode_s = decode_s
        self.token_s = token_s
        self.calls = 0

    def step(self, plans, growth=0):
        self.calls += 1
        tokens = max(sum(work.length for work in plan.prefill) for plan in plans)
        return StepTime(self.decode_s * any(x.decode for x in plans) + self.token_s * tokens, 1)


def run(traffic, clock=None, sequences=8, pages=10_000, chunk=512, acceptance=0.0, **limits):
    engine = Limits(traffic.context, sequences, chunk, **limits)
    size = CacheSize(engine.sequences + 16 * engine.prefix_caching, pages)
    return simulate(traffic, clock or Clock(), size, engine, acceptance)


def load(traffic, *arguments, **options):
    return summarise(run(traffic, *arguments, **options), traffic)


def test_one_client_sees_the_idle_times():
    found = load(uniform(Request(1000, 11), 1, None))
    assert found.ttft_ms.mean == pytest.approx(100) and found.tpot_ms.p99 == pytest.approx(10)
    assert found.output_tokens_per_s == pytest.approx(11 / 0.2)


@pytest.mark.parametrize("utilisation", [0.3, 0.7])
def test_random_arrivals_wait_as_queueing_theory_says(utilisation):
    """This is an M/D/1 queue, whose mean wait the Pollaczek-Khinchine formula gives."""
    found = load(uniform(Request(100, 1), 1, 100 * utilisation, count=5000), sequences=1)
    wait_ms = 10 * utilisation / (2 * (1 - utilisation))
    assert found.ttft_ms.mean - 10 == pytest.approx(wait_ms, rel=0.12)
    assert not found.is_overloaded


def test_arrivals_that_outrun_the_service_are_an_overload_and_pass_no_limit():
    found = load(uniform(Request(100, 1), 1, 120, count=500), sequences=1)
    assert found.is_overloaded and not found.passes()
    assert found.requests_per_s == pytest.approx(100, rel=0.02)


def test_a_limit_applies_to_what_users_see_and_not_to_an_idle_step():
    """A step takes 44.8 ms, but the other users' prompts come between a user's tokens."""
    traffic = uniform(Request(8192, 1536), 100, None, count=100)
    clock = Clock(decode_s=0.0448, token_s=0.64 / 8192)
    served = run(traffic, clock, sequences=100, chunk=4096)
    found = summarise(served, traffic, LatencyLimits(token_ms=50))
    assert found.tpot_ms.mean == pytest.approx(44.8 + 99 * 640 / 1536, rel=0.03)
    assert found.within_limits == 0 and not found.passes()


@pytest.mark.parametrize("rate", [None, 3, 30])
def test_throughput_concurrency_and_latency_obey_littles_law(rate):
    traffic = uniform(Request(300, 40), 8, rate, count=200)
    served = run(traffic, replicas=2)
    found = summarise(served, traffic)
    reply_s = (found.ttft_ms.mean + 39 * found.tpot_ms.mean) / 1000
    assert found.output_tokens_per_s / 40 * reply_s == pytest.approx(found.concurrency)

    arrivals, ends = np.array([(x.arrival, x.end) for x in served.outcomes]).T
    moments = np.linspace(arrivals.min(), ends.max(), 2000)[:, None]
    in_hand = ((arrivals <= moments) & (moments < ends)).sum(1).mean()
    assert in_hand == pytest.approx(found.concurrency, rel=0.04)


def test_drafts_shorten_a_token_by_the_tokens_that_a_step_can_expect():
    found = load(uniform(Request(10, 4000), 1, None), drafts=2, acceptance=0.5)
    assert found.tpot_ms.mean == pytest.approx(10 / 1.75, rel=0.02)


def test_scarce_pages_preempt_and_slow_everyone():
    traffic = uniform(Request(100, 500), 8, None, count=16)
    roomy, tight = load(traffic), load(traffic, pages=20)
    assert roomy.preemptions == 0 < tight.preemptions
    assert tight.output_tokens_per_s < 0.9 * roomy.output_tokens_per_s


def test_a_shared_prefix_is_computed_about_once():
    traffic = uniform(Request(1100, 2, blocks=((0, 1024),)), 1, 1, count=40)
    found = load(traffic, prefix_caching=True)
    assert found.cached_share == pytest.approx(1024 / 1100 * 39 / 40, rel=0.01)
    assert found.ttft_ms.p50 == pytest.approx(7.6)


requests = st.builds(Request, st.integers(1, 400), st.integers(1, 300), st.floats(0, 3))


@settings(max_examples=30)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.sampled_from([None, 1, 3]),
    st.integers(6, 16),
    st.sampled_from([1, 2]),
)
def test_taking_equal_steps_together_changes_no_requests_times(drawn, clients, pages, replicas):
    traffic = Traffic(tuple(sorted(drawn, key=lambda x: x.arrival_s)), clients)
    options = {"sequences": 4, "pages": pages, "chunk": 128, "replicas": replicas}
    clock = Clock(decode_s=2**-7 + 2**-30, token_s=2**-14)  # whose sums are exact
    together = run(traffic, clock, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation._Simulation, "_equal_steps", lambda *_: 1)
        singly = run(traffic, clock, **options)
    for first, second in zip(together.outcomes, singly.outcomes, strict=True):
        assert (first.first_token, first.end) == pytest.approx((second.first_token, second.end))
        assert first.preemptions == second.preemptions


def test_the_work_grows_with_the_requests_and_not_with_their_tokens():
    def calls(count, output):
        clock = Clock()
        traffic = uniform(Request(100, output), 8, 50, count)
        run(replace(traffic, request_rate=None), clock)
        return clock.calls

    assert calls(1000, 100) < 11 * calls(100, 100)
    assert calls(100, 10_000) < 1.5 * calls(100, 100)


def test_a_step_waits_for_its_busiest_rank():
    assert busiest_rank(32, 512, 8, ranks=1, skew=0) == pytest.approx(1)
    # The fullest of 8 bins gets 2.6 of 8 balls, on average.
    assert busiest_rank(1, 512, 8, ranks=8, skew=0) == pytest.approx(2.6, rel=0.06)
    even, skewed = (busiest_rank(8192, 512, 8, 8, skew) for skew in (0, 1))
    assert 1 < even < 1.05 and skewed > 1.5


def test_a_trace_that_outruns_the_service_is_an_overload_too():
    traffic = replace(uniform(Request(100, 1), 1, 1000, count=500), request_rate=None)
    assert load(traffic, sequences=1).is_overloaded


@pytest.mark.parametrize(("rate", "is_overloaded"), [(0.2, False), (2, True)])
def test_a_stream_of_long_replies_is_run_until_it_is_steady(rate, is_overloaded):
    """A reply takes 75 s, so 64 at a time are 0.85 a second. The first 60 never wait."""
    served = partial(run, clock=Clock(0.05, 0), sequences=64)
    traffic = replace(uniform(Request(10, 1501), 1, rate, count=60), is_endless=True)
    found = steady_load(served, traffic, LatencyLimits(), 0)
    assert found.is_overloaded == is_overloaded
    if not is_overloaded:
        assert (found.requests_per_s, found.concurrency) == pytest.approx((0.2, 15), rel=0.01)


def test_the_requests_that_load_a_closed_loop_share_its_prefix_too():
    request = Request(2048, 8, blocks=((0, 1920),))
    short, long = (
        load(uniform(request, 16, None, count), sequences=16, prefix_caching=True)
        for count in (16, 160)
    )
    assert short.output_tokens_per_s == pytest.approx(long.output_tokens_per_s, rel=0.25)
