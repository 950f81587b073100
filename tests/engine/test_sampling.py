import numpy as np
import pytest

from ling_jax import LingError, SamplingParams
from ling_jax.engine.distribution import sample, token_logprobs
from ling_jax.engine.sampler import Sampler

LOGITS = np.append(np.log([0.15, 0.5, 0.05, 0.3]), -np.inf).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, [15, 50, 5, 30, 0]),
        ({"temperature": 0.5}, [15**2, 50**2, 5**2, 30**2, 0]),
        ({"temperature": 1, "top_k": 3}, [15, 50, 0, 30, 0]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.79}, [0, 50, 0, 30, 0]),
        ({"temperature": 1, "top_p": 0.81}, [15, 50, 0, 30, 0]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.5}, [0, 50, 0, 30, 0]),
    ],
)
def test_tokens_come_from_the_stated_distribution(options, weights):
    random, params = np.random.default_rng(0), SamplingParams(**options)
    shares = np.bincount([sample(LOGITS, params, random) for _ in range(4000)], minlength=5) / 4000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.025)
    assert not shares[np.array(weights) == 0].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1), ("temperature", float("nan")), ("temperature", "hot"),
        ("temperature", 10**400), ("top_p", 0), ("top_p", 1.5), ("top_k", 2.5), ("seed", -1),
        ("max_tokens", 0), ("stop", [""]), ("stop", 5), ("presence_penalty", 3), ("logprobs", 21),
        ("logit_bias", {1: 101}), ("json_schema", "{}"),
    ],
)  # fmt: skip
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(LingError, match=f"{name} is .* must be"):
        SamplingParams(**{name: value})


def test_top_p_and_top_k_agree_with_sorting_over_many_blocks():
    logits = 3 * np.random.default_rng(0).standard_normal(5000).astype(np.float32)
    order, random = np.argsort(-logits), np.random.default_rng(0)
    shares = np.exp(logits[order]) / np.exp(logits).sum()
    nucleus = np.searchsorted(shares.cumsum(), 0.4) + 1
    for options, kept in (({"top_p": 0.4}, nucleus), ({"top_k": 5}, 5), ({"top_k": 12}, 12)):
        params = SamplingParams(temperature=1, **options)
        counts = np.bincount([sample(logits, params, random) for _ in range(1500)], minlength=5000)
        assert set(np.flatnonzero(counts)) == set(order[:kept])
        assert (
            np.abs(counts[order[:kept]] / 1500 - shares[:kept] / shares[:kept].sum()).max() < 0.04
        )


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.75}, [0, 1, 0, 2, 1]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0, 0]),  # the prompt holds token 0
        ({"logit_bias": {"2": 1.5}}, [2, 2, 2, 2, 2]),
    ],
)
def test_penalties_follow_their_definitions(options, chosen):
    params, logits = SamplingParams(temperature=0, **options), np.float32([2, 1.5, 0.8, 9])
    sampler = Sampler(params, np.random.default_rng(0), [0], forbidden_ids=np.array([3]))
    assert [sampler.choose(logits) for _ in chosen] == chosen


def test_logprobs_are_those_of_the_softmax():
    found = token_logprobs(LOGITS + 7, 2, top=2)
    assert np.exp(found.logprob) == pytest.approx(0.05, rel=1e-5) and list(found.top) == [1, 3]
    assert token_logprobs(LOGITS, 2, top=0).top == {}
