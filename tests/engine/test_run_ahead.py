"""An engine that starts each decode pass before it has the last one's tokens changes no reply."""

from collections import Counter
from dataclasses import replace
from functools import cache
from random import Random

import jax
import numpy as np
import pytest

from ling_jax import LLM, SamplingParams
from tests.engine.test_engine import POISON, SIZES, assert_same_until_cancelled, forget, tokens
from tests.engine.test_scheduler import assert_books_balance
from tests.support import edit_tensors, small_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=12)
COMPILING = "/jax/core/compile/backend_compile_duration"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = small_checkpoint(tmp_path_factory.mktemp("ahead") / "m", num_nextn_predict_layers=1)
    edit_tensors(folder, lambda x: x["model.word_embeddings.weight"][POISON].fill(np.nan))

    @cache
    def load(layout=None, drafts=0):
        return LLM(folder, "xla", "float32", layout, **SIZES, drafts=drafts, prefix_caching=True)

    return load


def on_host(llm, prompt, params=GREEDY):
    """Log-probabilities make the host choose each token, before the next pass is planned."""
    forget(llm)
    [output] = llm.generate([prompt], replace(params, logprobs=0))
    forget(llm)
    return output


def numbered(llm, prompt, params, number):
    """A stream whose tokens the device draws with keys of this number."""
    stream = llm.stream(prompt, params)
    stream._generation.sampler._number = number
    return stream


def test_a_decode_pass_starts_before_the_last_is_collected_and_brings_back_no_logits(
    load, monkeypatch
):
    llm, events = load(), []
    runner = llm._engine.runner
    forward, collect = runner.forward, runner.collect
    forget(llm)
    monkeypatch.setattr(runner, "forward", lambda *x: events.append("start") or forward(*x))
    monkeypatch.setattr(runner, "collect", lambda x: events.append(x.logits) or collect(x))
    llm.generate([[1, 2]], replace(GREEDY, max_tokens=4))
    assert events == ["start", None, "start", "start", None, "start", None, None]


@pytest.mark.parametrize(
    ("layout", "drafts", "seeds"),
    [
        (None, 0, 3),
        pytest.param("dp=2,tp=2,ep=4", 0, 2, marks=pytest.mark.slow),
        pytest.param("dp=2,tp=2,partitioner=auto", 0, 1, marks=pytest.mark.slow),
        pytest.param(None, 2, 1, marks=pytest.mark.slow),
    ],
)
def test_each_reply_is_what_it_would_be_alone(load, layout, drafts, seeds):
    llm, seen = load(layout, drafts), Counter()
    kinds = [{}, {}, {"temperature": 1, "top_k": 9}, {"temperature": 1, "top_k": 0, "top_p": 0.7}]
    for seed in range(seeds):
        random, requests = Random(seed), []
        for number in range(16):
            prompt = tokens(random.randrange(3), random.choice([20, 115, 120, 245]))
            prompt += tokens(random.random(), 3)
            params = replace(GREEDY, max_tokens=random.randint(1, 30), **random.choice(kinds))
            forget(load())
            expected = numbered(load(), prompt, params, number).output
            if number % 2:  # one of its own tokens stops it
                params = replace(params, stop_token_ids=expected.token_ids[-1:])
                expected = numbered(load(), prompt, params, number).output
            if not params.temperature:
                assert expected == on_host(load(), prompt, params)
                params = replace(params, logprobs=0) if number % 5 == 0 else params
            requests.append((prompt, params, number, expected))
        forget(llm, pages=4)
        streams = []
        while requests or not llm._engine.is_idle:
            if requests and random.random() < 0.5:
                *asked, expected = requests.pop()
                streams.append((numbered(llm, *asked), expected))
            if streams and random.random() < 0.05:
                random.choice(streams)[0].close()
            llm._engine.step()
            for scheduler in llm._engine.schedulers:
                assert_books_balance(scheduler)
        for stream, expected in streams:
            output = stream.output
            assert_same_until_cancelled(output, expected)
            seen.update({output.finish_reason: 1}, preemptions=stream._generation.preemptions)
        forget(llm)
    assert set(+seen) >= {"length", "stop", "cancelled"} and (seen["preemptions"] or layout)


@pytest.mark.parametrize("ending", ["stop id", "cancelled", "cancelled in a step"])
def test_the_state_that_is_cached_at_a_replys_end_has_only_its_tokens(load, ending, monkeypatch):
    llm, prompt = load(), tokens(3, 70)
    whole = on_host(llm, prompt).token_ids
    assert whole[5] not in whole[:5]
    stream = llm.stream(prompt, replace(GREEDY, stop_token_ids=whole[5:6]))
    while ending != "stop id" and stream._generation.reply_length < 3:
        llm._engine.step()
    if ending == "cancelled in a step":
        collect = llm._engine.runner.collect
        monkeypatch.setattr(llm._engine.runner, "collect", lambda x: stream.close() or collect(x))
    elif ending == "cancelled":
        stream.close()
    while not llm._engine.is_idle:
        llm._engine.step()

    kept = {"stop id": 5, "cancelled": 3, "cancelled in a step": 4}[ending]
    next_turn = prompt + whole[:kept] + tokens(4, 3)
    [resumed] = llm.generate([next_turn], replace(GREEDY, logprobs=0))
    assert resumed.cached_tokens == len(prompt) + kept
    logprobs = ([x.logprob for x in y.logprobs] for y in (resumed, on_host(llm, next_turn)))
    np.testing.assert_allclose(*logprobs, atol=2e-5)


def test_a_nan_in_a_pass_that_was_left_running_ends_only_its_reply(load):
    llm, prompts = load(), [[1, 2], [3, 4]]
    expected = on_host(llm, prompts[1])
    bad, good = (llm.stream(prompt, GREEDY) for prompt in prompts)
    llm._engine.step()
    bad._generation.token_ids[-1] = POISON
    assert "not finite" in bad.output.error and good.output == expected


def test_replies_outlive_a_failure_with_two_passes_in_flight(load, monkeypatch):
    llm, prompts = load(), [[1, 2], [3, 4]]
    expected = [on_host(llm, prompt) for prompt in prompts]
    streams = [llm.stream(prompt, GREEDY) for prompt in prompts]
    for _ in range(4):
        llm._engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm._engine.runner, "collect", lambda _: 1 / 0)
        llm._engine.step()
    assert [stream.output for stream in streams] == expected


@pytest.mark.slow
@pytest.mark.parametrize("layout", [None, "dp=2,tp=2,ep=4"])
def test_jax_compiles_nothing_after_warming_up(load, layout):
    """JAX compiles again if an argument lies on the devices otherwise, unseen by the engine."""
    llm, events = load(layout), []
    jax.clear_caches()
    llm._engine.warm_up()
    kinds = {}, {"temperature": 1, "top_k": 9}, {"temperature": 1, "top_k": 0}, {"logprobs": 0}
    each = [replace(GREEDY, max_tokens=16 - 4 * n, **kind) for n, kind in enumerate(kinds)]

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        llm.generate([[1, 2]] * 4, each)
        assert COMPILING not in events
        jax.jit(lambda: 1.5)()
        assert COMPILING in events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
