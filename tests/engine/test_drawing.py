"""Tokens that are drawn on the device, against the distribution that sorting gives."""

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

import ascend_xla_backend as ascend
from ling_jax import SamplingParams
from ling_jax.engine.drawing import NOT_FINITE, Draw, draw, pack_draws
from ling_jax.engine.sampler import Sampler

VOCAB, ROWS = 700, 4000  # the last block is partly filled
LOGITS = 3 * np.random.default_rng(0).standard_normal(VOCAB).astype(np.float32)
LOGITS[-1] = 7
FORBIDDEN = np.arange(VOCAB)[None] == LOGITS.argmax()
MIXED = [
    SamplingParams(temperature=0),
    SamplingParams(temperature=2, top_k=20, top_p=0.9),
    SamplingParams(temperature=2, top_p=0.9),
]


def drawn(each, logits=LOGITS, first_key=0, function=jax.jit(draw)):  # noqa: B008
    draws = [Draw(row, params, (7, first_key + row)) for row, params in enumerate(each)]
    logits = np.broadcast_to(logits, (len(each), VOCAB))
    return np.asarray(function(logits, FORBIDDEN, pack_draws(draws, len(each))))


def shares_by_sorting(temperature, top_k=VOCAB, top_p=1, min_p=0):
    logits = np.where(FORBIDDEN[0], -np.inf, LOGITS.astype(np.float64))
    order = np.argsort(-logits)[:top_k]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    weights = weights[weights >= min_p]
    weights = weights[: np.searchsorted(weights.cumsum(), top_p * weights.sum()) + 1]
    return order[: len(weights)], weights / weights.sum()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 2, "top_p": 0.3},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 1, "min_p": 0.05, "top_p": 0.8},
        {"temperature": 3, "top_k": 64},
        {"temperature": 1, "top_k": 20, "top_p": 0.8},
        {"temperature": 1, "top_k": 40, "min_p": 0.1},
    ],
    ids=str,
)
def test_tokens_come_from_the_stated_distribution(options):
    tokens, shares = shares_by_sorting(**options)
    counts = np.bincount(drawn([SamplingParams(**options)] * ROWS), minlength=VOCAB)[tokens]
    assert counts.sum() == ROWS
    bins = np.minimum(np.arange(len(tokens)), np.sum(shares * ROWS > 10))  # the rare ones together
    assert chisquare(np.bincount(bins, counts), np.bincount(bins, shares * ROWS)).pvalue > 0.001


@pytest.mark.parametrize("top_k", [0, 5])
@pytest.mark.parametrize("options", [{"temperature": 1e-40}, {"top_p": 1e-300}, {"min_p": 1}])
def test_extreme_settings_leave_the_likeliest_token(options, top_k):
    params = SamplingParams(**{"temperature": 1, "top_k": top_k} | options)
    assert set(drawn([params] * ROWS)) == {np.argsort(LOGITS)[-2]}


def test_a_rows_token_does_not_depend_on_its_batch():
    each = MIXED * 8
    alone = [drawn([params], first_key=row)[0] for row, params in enumerate(each)]
    assert drawn(each).tolist() == alone and len(set(alone)) > 6


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_marks_its_own_row(bad):
    logits = np.tile(LOGITS, (6, 1))
    logits[:3, 5] = bad
    tokens = drawn(MIXED * 2, logits)
    assert tokens.tolist() == [NOT_FINITE] * 3 + drawn(MIXED, first_key=3).tolist()


def test_ascend_draws_what_xla_does():
    each = MIXED[:2] * 4
    assert drawn(each, function=ascend.jit(draw)).tolist() == drawn(each).tolist()


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"temperature": 0, "seed": 1}, "greedy"),
        ({"top_k": 64}, "top_k"),
        ({"top_k": -1, "top_p": 0.5}, "whole"),
        ({"top_k": 65}, None),
        ({"seed": 0}, None),
        ({"logprobs": 0}, None),
        ({"min_tokens": 1}, None),
        ({"logit_bias": {1: 1}}, None),
        ({"repetition_penalty": 1.1}, None),
        ({"presence_penalty": 1}, None),
        ({"frequency_penalty": 1}, None),
    ],
)
def test_the_device_draws_only_what_it_can_draw_rightly(options, method):
    params = SamplingParams(**{"temperature": 1} | options)
    assert Sampler(params, np.random.default_rng(0), [1], np.empty(0, int)).method == method
