"""Attention, experts and dense products: one suite that every backend must pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import CASES, normal
from mutate_sync import survey

import ascend_xla_backend as ascend
from ling_jax import kernels
from ling_jax.kernels.activation import SwiGlu
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.attention.pallas import Tiles, _page_index
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.dense.api import project
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import Weight, from_storage, storage_dtype
from ling_jax.models.registry import read_config
from tests.support import BACKENDS, DATA, relative_error

DTYPES = [jnp.float32, jnp.bfloat16]
on_every_backend = pytest.mark.parametrize("backend", BACKENDS)
in_both_types = pytest.mark.parametrize(
    ("dtype", "limit"), [(jnp.float32, 2e-6), (jnp.bfloat16, 6e-3)]
)


def wide(x):
    return np.asarray(from_storage(x), np.float64)


def run(case, dtype, backend):
    function, arguments = CASES[case](dtype, backend)
    with ascend.emulate(shuffle=3) if backend == "ascend" else jax.named_scope(backend):
        return function(*arguments), arguments


@on_every_backend
@in_both_types
@pytest.mark.parametrize("case", ["mla_prefill", "mla_decode"])
def test_attention_sees_each_tokens_own_past_and_nothing_else(case, dtype, limit, backend):
    (output, log_sum), (q, pages, rows, table) = run(case, dtype, backend)
    for row in range(3):
        latents = wide(pages)[table[row]].reshape(-1, 48)
        for offset in range(rows.lengths[row]):
            token, seen = rows.starts[row] + offset, latents[: rows.positions[row] + offset + 1]
            weights = np.exp(wide(q)[token] @ seen.T * 0.2)
            assert (
                relative_error(output[token], weights @ seen[:, :32] / weights.sum(1)[:, None])
                < limit
            )
            np.testing.assert_allclose(log_sum[token], np.log(weights.sum(1)), atol=1e-5)


@settings(max_examples=10)
@given(
    st.builds(AttentionSchedule, st.sampled_from([2, 8, 64]), st.integers(1, 3), st.integers(1, 3)),
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 20)), min_size=3, max_size=3),
)
def test_attention_is_the_same_under_any_schedule(schedule, sequences):
    positions, lengths = np.array(sequences, np.int32).T
    rows = Rows(lengths.cumsum(dtype=np.int32) - lengths, lengths, positions, np.arange(3))
    latents = np.array(normal(0, 3, 128, 24))
    latents[np.arange(128) >= (positions + lengths)[:, None]] = np.nan
    table = np.arange(48, dtype=np.int32).reshape(3, 16)
    arguments = normal(1, 60, 2, 24), latents.reshape(48, 8, 24), rows, table, 16, 0.3
    with ascend.emulate(shuffle=1):
        results = attend(*arguments, "ascend", schedule)
    for actual, expected in zip(results, attend(*arguments, "xla"), strict=True):
        np.testing.assert_allclose(actual[: lengths.sum()], expected[: lengths.sum()], atol=1e-5)


@on_every_backend
@in_both_types
def test_experts_mix_as_a_plain_loop_mixes_them(dtype, limit, backend):
    output, (x, chosen, weights, matrices) = run("experts", dtype, backend)
    x, (gate, up, down) = wide(x), (wide(matrix.data) for matrix in matrices)
    expected = np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(chosen):
        if expert < 4:
            opening = gate[expert] @ x[token]
            hidden = np.minimum(opening / (1 + np.exp(-opening)), 1.5) * np.clip(
                up[expert] @ x[token], -1.5, 1.5
            )
            expected[token] += float(weights[token, choice]) * down[expert] @ hidden
    assert relative_error(output, expected) < limit and not output[5].any()


@on_every_backend
@in_both_types
def test_a_dense_product_with_ragged_edges(dtype, limit, backend):
    output, (x, weight) = run("matmul", dtype, backend)
    assert relative_error(output, wide(x) @ wide(weight.data).T) < limit


def flash_on_one_of_eight_ranks(tokens, dtype, backend):
    """Each operation, as a function and shapes: 4 heads and 64 whole experts."""
    config, shaped = read_config(DATA / "config.flash.json"), jax.ShapeDtypeStruct
    embed, heads, hidden = (
        config.hidden_size,
        config.num_attention_heads // 8,
        config.moe_intermediate_size,
    )
    width, stride, dtype = (
        config.kv_lora_rank + config.qk_rope_head_dim,
        1 if tokens == 32 else None,
        jnp.dtype(dtype),
    )
    x, rows = shaped((tokens, embed), jnp.float32), Rows(*[shaped((32,), jnp.int32)] * 4, stride)

    batch = (32, 1) if stride else (1, tokens)
    q, g = (shaped((*batch, heads, config.head_dim), t) for t in (dtype, jnp.float32))
    yield partial(kernels.kda, backend=backend), (q, q, q, g, shaped((*batch, heads), jnp.float32))

    pages, table = shaped((2048, 128, width), storage_dtype(dtype)), shaped((32, 2048), jnp.int32)
    attention = partial(attend, rank=config.kv_lora_rank, scale=0.07, backend=backend)
    yield attention, (shaped((tokens, heads, width), dtype), pages, rows, table)

    stacks = [
        Weight(shaped((64, *x), jnp.uint16)) for x in ((hidden, embed),) * 2 + ((embed, hidden),)
    ]
    routes = [shaped((tokens, config.num_experts_per_tok), t) for t in (jnp.int32, jnp.float32)]
    yield (
        partial(mix_experts, activation=SwiGlu(4.0), dtype=dtype, backend=backend),
        (x, *routes, stacks),
    )

    for outputs in (heads, heads * config.head_dim, width, config.vocab_size // 8):
        weight = Weight(shaped((outputs, embed), jnp.bfloat16))
        yield partial(project, dtype=dtype, backend=backend), (x, weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [32, 4096])
def test_every_kernel_compiles_within_the_buffers_at_flashs_real_shapes(tokens, dtype):
    operations = flash_on_one_of_eight_ranks(tokens, dtype, "ascend")
    programs = [p for function, shapes in operations for p in ascend.compile(function, *shapes)]
    prefill = (
        ("kda_factorise", "kda_advance") if dtype == jnp.bfloat16 else ("kda_chunked",)
    )  # tuned
    phase = ("kda_recurrent", "mla_decode") if tokens == 32 else (*prefill, "mla_prefill")
    experts = "experts_gate_up", "experts_down"
    experts = experts if tokens == 32 else ("experts_dispatch", *experts, "experts_combine")
    assert [p.name for p in programs] == [*phase, *experts, *["matmul"] * 4]


@pytest.mark.parametrize("tokens", [32, 4096])
def test_every_kernel_lowers_for_tpu(tokens):
    for function, shapes in flash_on_one_of_eight_ranks(tokens, jnp.bfloat16, "pallas"):
        lowered = jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",))
        assert "tpu_custom_call" in lowered.as_text()


# These write nothing for a padding row or past a sequence's end, and their callers mask that part.
SKIP_PADDING = {
    "mla_prefill",
    "mla_decode",
    "index_scores",
    "top_k_peaks",
    "experts_gate_up",
    "experts_down",
}


@pytest.mark.parametrize("dtype", [pytest.param(jnp.float32, marks=pytest.mark.slow), jnp.bfloat16])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_the_checker_proves_each_kernel_safe_and_finds_no_error_without_scalars(case, dtype):
    function, arguments = CASES[case](dtype, "ascend")
    calls = ascend.record(function, *arguments)
    assert calls
    for call in calls:
        found = {x.kind for x in ascend.check(call.program, call.operands)}
        assert found == ({"unwritten"} if call.program.name in SKIP_PADDING else set())
        is_steered = call.program.name not in ("matmul", "top_k_runs", "top_k_choose")
        expected = {"unproved"} if is_steered else set()
        assert {x.severity for x in ascend.check(call.program)} == expected


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_checker_reports_every_harmful_removal_of_a_synchronisation(case):
    """A sample. scripts/mutate_sync.py tries them all."""
    function, arguments = CASES[case](jnp.float32, "ascend")
    for call in ascend.record(function, *arguments):
        counts = survey(call, orders=3, every=7)
        assert counts["harmful"] > 0 and counts["missed"] == 0


@pytest.mark.parametrize(("wide", "pages"), [(2, [1, 5, 5, 5, 5]), (0, [1] * 5)])
def test_a_page_that_only_wide_steps_use_stays_put_after_them(wide, pages):
    tiles = Tiles(*(jnp.array([x]) for x in (0, 0, 11 * 16, wide, 5)))
    index, table = _page_index(1, 16, AttentionSchedule(pages=4)), jnp.arange(11)[None]
    assert [index(0, 0, 0, step, *tiles, table)[0] for step in range(5)] == pages
