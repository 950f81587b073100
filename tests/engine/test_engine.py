"""A reply is the same however it is scheduled: batched, cached, preempted or drafted."""

from collections import Counter
from dataclasses import replace
from functools import cache
from random import Random

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from ling_jax import LLM, SamplingParams
from ling_jax.engine.prefix_cache import PrefixCache
from ling_jax.engine.sampler import Sampler
from tests.engine.test_scheduler import assert_books_balance, assert_everything_comes_back
from tests.support import BACKENDS, edit_tensors, small_checkpoint

POISON = 511  # a token whose embedding is NaN, and which is never sampled
GREEDY = SamplingParams(temperature=0, max_tokens=12, logit_bias={POISON: -100})
SIZES = {"max_model_len": 384, "max_num_seqs": 4, "prefill_chunk": 32}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = small_checkpoint(tmp_path_factory.mktemp("engine") / "m", num_nextn_predict_layers=1)
    edit_tensors(folder, lambda x: x["model.word_embeddings.weight"][POISON].fill(np.nan))

    @cache
    def load(drafts, backend, layout):
        llm = LLM(folder, backend, "float32", layout, **SIZES, drafts=drafts, prefix_caching=True)
        if drafts or backend != "xla":  # the largest shapes alone, for half the compiling
            del llm._engine.runner._decode_shapes[:-1], llm._engine.runner._prefill_shapes[:-1]
        return llm

    return lambda drafts=0, backend="xla", layout=None: load(drafts, backend, layout)


@pytest.fixture
def alone(load):
    """A reply with nothing else running, nothing cached and no drafts."""

    def alone(prompt, params=GREEDY):
        forget(load())
        [output] = load().generate([prompt], params)
        assert output.cached_tokens == 0
        forget(load())
        return output

    return alone


def forget(llm, pages=None):
    """Empties the prefix cache, and leaves the scheduler only so many pages."""
    llm._engine.step()
    for scheduler in llm._engine.schedulers:
        assert_everything_comes_back(scheduler)
        scheduler.pages = type(scheduler.pages)(pages or llm._engine.runner._size.pages)
        scheduler.prefixes = PrefixCache(scheduler.slots, scheduler.pages)


def tokens(seed, count):
    return Random(seed).choices(range(POISON), k=count)


def assert_same_until_cancelled(output, expected):
    if output.finish_reason == "cancelled":
        assert output.token_ids == expected.token_ids[: len(output.token_ids)]
    else:
        assert output == expected


def set_drafts(stream, expected, right):
    """Random weights draft badly. This makes the first `right` drafts right, and the rest wrong."""
    sequence = stream._generation
    coming = expected.token_ids[len(sequence.token_ids) - sequence.prompt_length :]
    for n, token in enumerate(coming[: len(sequence.drafts)]):
        sequence.drafts[n] = token if n < right else (token + 1) % POISON


@pytest.mark.parametrize(
    ("drafts", "backend", "layout", "seeds"),
    [
        (3, "xla", None, 3),
        pytest.param(0, "xla", None, 3, marks=slow),
        pytest.param(1, "xla", None, 3, marks=slow),
        pytest.param(2, "xla", "dp=2,tp=2,ep=4", 2, marks=slow),
        pytest.param(2, "ascend", None, 1, marks=slow),
    ],
)
def test_each_reply_is_what_it_would_be_alone(load, alone, drafts, backend, layout, seeds):
    llm, seen = load(drafts, backend, layout), Counter()
    for seed in range(seeds):
        random, requests = Random(seed), []
        for n in range(12):
            # Many end just short of a page, so that their replies need one more.
            length = random.choice([random.randint(1, 260), 118, 120, 245])
            prompt = tokens(random.randrange(3), random.randint(length // 2, length))
            prompt += tokens(random.random(), length - len(prompt))
            sampled = {"temperature": 1, "top_p": 0.9, "seed": n, "frequency_penalty": 0.5}
            params = replace(GREEDY, max_tokens=random.randint(1, 30), **sampled if n % 2 else {})
            requests.append((prompt, params, alone(prompt, params)))
        forget(llm, pages=4)
        streams = []
        while requests or not llm._engine.is_idle:
            if requests and random.random() < 0.5:
                prompt, params, expected = requests.pop()
                streams.append((llm.stream(prompt, params), expected))
            if streams and random.random() < 0.03:
                random.choice(streams)[0].close()
            for stream, expected in streams:
                set_drafts(stream, expected, right=random.randint(0, 3))
            llm._engine.step()
            for scheduler in llm._engine.schedulers:
                assert_books_balance(scheduler)
        for stream, expected in streams:
            output = stream.output
            assert_same_until_cancelled(output, expected)
            seen.update(
                {output.finish_reason: 1},
                hits=output.cached_tokens,
                preemptions=stream._generation.preemptions,
                accepted=output.accepted_tokens,
                rejected=output.drafted_tokens - output.accepted_tokens,
            )
        forget(llm)
    wanted = {"length", "cancelled", "hits", "preemptions"}
    assert set(+seen) == wanted | ({"accepted", "rejected"} if drafts else set())


def held_for(llm, sequence):
    kda, mla, _ = llm._engine.runner.caches
    recurrent = [np.asarray(x)[sequence.slot] for x in (kda.states, *kda.histories)]
    return [*recurrent, np.concatenate(np.asarray(mla.pages)[sequence.pages])[: sequence.computed]]


@pytest.mark.parametrize("right", range(4))
def test_rejected_drafts_leave_nothing_in_the_caches(load, alone, right):
    prompt, held = tokens(0, 126), []  # the drafts cross into a new page
    expected = alone(prompt)
    for llm in (load(3), load()):
        stream = llm.stream(prompt, GREEDY)
        while stream._generation.computed <= len(prompt) + right:
            set_drafts(stream, expected, right)
            llm._engine.step()
        assert stream._generation.computed == len(prompt) + 1 + right
        held.append(held_for(llm, stream._generation))
        assert stream.output == expected
    for drafted, plain in zip(*held, strict=True):
        np.testing.assert_allclose(drafted, plain, atol=2e-5, equal_nan=False)


def test_the_first_draft_is_the_mtp_layers_choice_after_any_rollback(load, alone):
    llm, prompt = load(3), tokens(1, 40)
    expected = alone(prompt)
    choices = llm.mtp_logits(prompt + expected.token_ids).argmax(-1)
    stream, checked = llm.stream(prompt, GREEDY), 0
    for right in (0, 0, 2, 0, 1, 3):
        set_drafts(stream, expected, right)
        llm._engine.step()
        if drafts := stream._generation.drafts:
            assert drafts[0] == choices[stream._generation.computed - 1]
            checked += 1
    assert checked >= 4


@pytest.mark.slow
def test_sampling_with_drafts_keeps_the_models_distribution(load):
    """Of the second token, which is the one that a draft is for. Half the drafts are the mode."""
    llm, prompt, shares = load(3), tokens(2, 5), Counter()

    def likeliest(ids):
        logits = load().logits(ids)[-1, :POISON].astype(np.float64)
        top = np.argsort(-logits)[:3]
        return dict(zip(top, np.exp(logits[top]) / np.exp(logits[top]).sum(), strict=True))

    following = {first: likeliest([*prompt, first]) for first in likeliest(prompt)}
    for first, share in likeliest(prompt).items():
        shares.update({(first, x): share * p for x, p in following[first].items()})
    params = replace(GREEDY, temperature=1, top_p=1, top_k=3, max_tokens=3)
    streams = [llm.stream(prompt, replace(params, seed=seed)) for seed in range(400)]
    while not llm._engine.is_idle:
        for sequence in llm._engine.schedulers[0].running:
            if sequence.drafts and sequence.sampler.params.seed % 2:
                sequence.drafts = [next(iter(following[sequence.token_ids[-1]]))]
        llm._engine.step()
    counts = Counter(tuple(stream.output.token_ids[:2]) for stream in streams)
    assert counts.keys() <= shares.keys() and sum(x.output.accepted_tokens for x in streams) > 50
    assert chisquare([counts[x] for x in shares], [400 * p for p in shares.values()]).pvalue > 0.01


def test_a_prefix_hit_restores_the_latents_the_state_and_the_history(load, alone):
    llm, first, second = load(), tokens(3, 120), tokens(3, 100) + tokens(4, 30)
    params = replace(GREEDY, logprobs=0)
    cold = alone(second, params)
    [reply] = llm.generate([first], GREEDY)
    [warm] = llm.generate([second], params)
    assert warm == cold and warm.cached_tokens == 64
    np.testing.assert_allclose(*([x.logprob for x in y.logprobs] for y in (warm, cold)), atol=2e-5)

    next_turn = first + reply.token_ids + tokens(5, 9)
    [resumed] = llm.generate([next_turn], GREEDY)
    assert resumed.cached_tokens == 131 and resumed == alone(next_turn)


@pytest.mark.parametrize(
    "backend", [x if x == "xla" else pytest.param(x, marks=slow) for x in BACKENDS]
)
def test_a_nan_ends_its_own_request_and_no_other(load, alone, backend):
    llm, bad = load(0, backend), [1, 2, POISON, *tokens(6, 70)]
    prompts = [tokens(7, 5), [POISON] * 3, tokens(8, 9), bad, bad[:2], bad]
    expected = [None if POISON in prompt else alone(prompt) for prompt in prompts]
    for _ in range(2):  # the second time, in slots and pages that held a NaN
        for output, wanted in zip(llm.generate(prompts, GREEDY), expected, strict=True):
            assert output == wanted or (not wanted and "not finite" in output.error)
            assert output.cached_tokens == 0


def test_a_nan_from_a_wrong_draft_does_no_harm(load, alone):
    llm, prompt = load(3), tokens(10, 5)
    stream = llm.stream(prompt, GREEDY)
    llm._engine.step()
    stream._generation.drafts = [POISON] * 3
    assert stream.output == alone(prompt)


def test_a_fault_in_one_replys_sampling_ends_that_reply(load, alone, monkeypatch):
    expected, choose = alone([1, 2]), Sampler.choose
    monkeypatch.setattr(Sampler, "choose", lambda x, y: 1 / 0 if x.params.seed else choose(x, y))
    failed, fine = load().generate([[1, 2]] * 2, [replace(GREEDY, seed=1), GREEDY])
    assert "ZeroDivisionError" in failed.error and fine == expected


def test_a_request_that_breaks_every_step_it_is_in_is_found_and_ended(load, alone, monkeypatch):
    llm, prompts = load(), [[1, 2], [3, 500], [4, 5]]
    expected, forward = [alone(prompt) for prompt in prompts], llm._engine.runner.forward

    def fragile(step, *others):
        if step.rows.stride is None and 500 in step.token_ids:
            raise MemoryError
        return forward(step, *others)

    monkeypatch.setattr(llm._engine.runner, "forward", fragile)
    streams, failures = [llm.stream(prompt, GREEDY) for prompt in prompts], 0
    while not llm._engine.is_idle:
        try:
            llm._engine.step()
        except MemoryError:
            failures += 1
    assert failures == 2 and "MemoryError" in streams[1].output.error
    assert [streams[0].output, streams[2].output] == expected[::2]


@pytest.mark.parametrize("budget", [500_000, 2_000_000])
def test_the_caches_fill_their_budget_and_stay_within_it(budget, tmp_path):
    folder = small_checkpoint(tmp_path / "m", num_nextn_predict_layers=1)
    llm = LLM(folder, max_model_len=1024, drafts=2, prefix_caching=True, cache_bytes=budget)
    assert (
        0.9 * budget < sum(x.nbytes for x in jax.tree.leaves(llm._engine.runner.caches)) <= budget
    )


def test_nothing_is_compiled_after_warming_up(load):
    llm = load()
    llm._engine.warm_up()
    compiled = llm.compile_seconds
    llm.generate([tokens(0, length) for length in (1, 2, 33, 200, 201)], GREEDY)
    assert llm.compile_seconds == compiled
