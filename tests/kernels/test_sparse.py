"""Sparse attention's kernels: one suite that every backend must pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import gathered

import ascend_xla_backend as ascend
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse.api import attend_gathered, index_scores, top_k
from ling_jax.kernels.sparse.schedule import TopKSchedule
from tests.kernels.test_heavy_kernels import in_both_types, run, wide
from tests.support import relative_error

on_every_form = pytest.mark.parametrize("backend", ["xla", "pallas", "ascend"])
AWKWARD = [0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-30, -1e-30, 1.0, 1 + 2**-23]


@on_every_form
@in_both_types
def test_scores_are_weighted_sums_of_rectified_products(dtype, limit, backend):
    scores, (q, weights, keys, _, table, counts) = run("index_scores", dtype, backend)
    for token in range(4):
        seen = wide(keys)[table[token // 2]].reshape(-1, 32)[: counts[token]]
        expected = wide(weights)[token] @ np.maximum(wide(q)[token] @ seen.T, 0)
        assert relative_error(np.asarray(scores)[token, : counts[token]], expected) < 2e-6


@pytest.mark.parametrize(
    ("backend", "block"), [("xla", 2), ("pallas", 8), ("ascend", 4), ("ascend", 128)]
)
@settings(max_examples=25)
@given(
    st.integers(0, 2**32),
    st.lists(
        st.sampled_from([0, 1, 129, 130, 131, 2048, 3072, 9000]) | st.integers(0, 9000),
        min_size=2,
        max_size=2,
    ),
    st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=4),
    st.sampled_from([0, 0.01, 0.5, 1]),
    st.sampled_from([-9, 0, 9]),
)
def test_top_k_is_exact_and_gives_a_tie_to_the_earlier(
    backend, block, seed, counts, values, share, shift
):
    random, k = np.random.default_rng(seed), 130
    scores = random.standard_normal((2, 9000), np.float32) + shift
    scores = np.where(
        random.random(scores.shape) < share, random.choice(values, scores.shape), scores
    ).astype(np.float32)
    with ascend.emulate(shuffle=1):
        found = top_k(scores, np.array(counts, np.int32), k, backend, TopKSchedule(block, 16))
    assert_best(found, scores, counts, k)


def assert_best(found, scores, counts, k):
    for row, count, columns in zip(
        np.where(np.isnan(scores), -np.inf, scores).tolist(), counts, found.tolist(), strict=True
    ):
        best = sorted(range(count), key=lambda column: -row[column])[:k]
        assert columns == sorted(best) + [0] * (k - len(best))


@pytest.mark.parametrize(
    ("width", "k", "block"),
    [
        (30_000, 700, 8),
        pytest.param(100, 130, 8, marks=pytest.mark.slow),
        pytest.param(9000, 3000, 8, marks=pytest.mark.slow),
        pytest.param(2**20, 2048, 32, marks=pytest.mark.slow),
    ],
)
def test_top_k_on_ascend_is_exact_wherever_the_best_scores_lie(width, k, block):
    random = np.random.default_rng(0)
    noise = random.standard_normal(width)
    tied = np.round(noise)
    awkward = np.where(random.random(width) < 0.5, random.choice(AWKWARD, width), noise)
    rising = np.arange(width) // 7  # so that the last part holds all the best
    scores = np.float32([noise, tied, awkward, rising, noise, np.full(width, np.nan)])
    counts = [width, width - 1, width, width - 37, min(k, width) - 5, width // 2]
    with ascend.emulate(shuffle=1):
        found = top_k(scores, np.int32(counts), k, "ascend", TopKSchedule(block, 64))
    assert_best(found, scores, counts, k)


@on_every_form
@in_both_types
@pytest.mark.parametrize("pool", [1, 4])
def test_gathered_attention_reads_the_chosen_latents_and_no_others(pool, dtype, limit, backend):
    function, (q, pages, starts, counts) = gathered(pool, dtype, backend)
    chosen = [
        (x[:, None] + np.arange(pool)).ravel()[:n] for x, n in zip(starts, counts, strict=True)
    ]
    latents = np.array(pages).reshape(64, 48)
    latents[np.setdiff1d(range(64), np.concatenate(chosen))] = (
        np.nan if dtype == jnp.float32 else 0x7FC0
    )
    with ascend.emulate(shuffle=2):
        output, log_sum = map(np.asarray, function(q, latents.reshape(pages.shape), starts, counts))
    for token in range(2):
        seen = wide(latents)[chosen[token]]
        weights = np.exp(wide(q)[token] @ seen.T * 0.2)
        assert (
            relative_error(output[token], weights @ seen[:, :32] / weights.sum(1)[:, None]) < limit
        )
        np.testing.assert_allclose(log_sum[token], np.log(weights.sum(1)), atol=1e-5)
    assert not output[2].any() and (log_sum[2] < -1e29).all()


def at_a_million_tokens(pool, backend):
    shaped, k = jax.ShapeDtypeStruct, 2048 // pool
    one, table = shaped((1,), jnp.int32), shaped((1, 8192), jnp.int32)
    q, weights = shaped((1, 32, 128), jnp.bfloat16), shaped((1, 32), jnp.float32)
    keys = shaped((8192, 128 // pool, 128), jnp.uint16)
    yield (
        lambda *x: index_scores(*x, backend),
        (q, weights, keys, Rows(one, one, one, one, 1), table, one),
    )
    yield partial(top_k, k=k, backend=backend), (shaped((1, 2**20 // pool), jnp.float32), one)
    arrays = (
        shaped((1, 4, 576), jnp.bfloat16),
        shaped((8192, 128, 576), jnp.uint16),
        shaped((1, k), jnp.int32),
        one,
    )
    yield lambda *x: attend_gathered(*x, pool, 512, 0.07, backend), arrays


@pytest.mark.parametrize("pool", [1, pytest.param(16, marks=pytest.mark.slow)])
def test_each_kernel_compiles_for_ascend_and_lowers_for_tpu_at_flashs_real_shapes(pool):
    names = [
        x.name
        for f, shapes in at_a_million_tokens(pool, "ascend")
        for x in ascend.compile(f, *shapes)
    ]
    sorting = {"top_k_sort", "top_k_runs", "top_k_choose"}
    narrowing = {"top_k_peaks"} if pool == 1 else set()  # pooled scores are few enough to sort
    assert set(names) == {"index_scores", "mla_gathered"} | sorting | narrowing
    for function, shapes in at_a_million_tokens(pool, "pallas"):
        assert (
            "tpu_custom_call"
            in jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",)).as_text()
        )
