"""Context and sequence parallelism."""

from functools import partial
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec
from kernel_cases import normal

from ling_jax import LLM, SamplingParams
from ling_jax.kernels import sequence_parallel
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.attention.softmax import merge
from ling_jax.kernels.context_parallel import Context
from ling_jax.kernels.convolution import convolve
from ling_jax.kernels.delta_rule.api import recur
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse.attention import Index, choose_latents
from sharding import Layout
from sharding.devices import make_mesh
from tests.layouts.test_partitioning import compiled_collectives
from tests.support import BACKENDS, small_checkpoint


def sequences(most_before, most_now):
    position = st.just(0) | st.integers(0, most_before)
    return st.lists(st.tuples(position, st.integers(0, most_now)), min_size=3, max_size=3)


def rows_of(sequences):
    positions, lengths = np.array(sequences, np.int32).T
    return Rows(
        lengths.cumsum(dtype=np.int32) - lengths, lengths, positions, np.array([2, 0, 3], np.int32)
    )


def on_ranks(layout, function):
    """Every rank is given the whole arguments, and their results are stacked."""

    def stacked(*arguments):
        return jax.tree.map(lambda x: x[None], function(*arguments))

    specs = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(tuple(layout.mesh_shape))}
    return jax.jit(jax.shard_map(stacked, mesh=make_mesh(layout), check_vma=False, **specs))


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_over_each_ranks_pages_merges_into_the_whole(backend):
    schedule = None if backend in ("xla", "cpu") else AttentionSchedule(8, 2, 2)

    @settings(max_examples=12)
    @given(sequences(100, 20))
    def check(sequences):
        rows, latents, parts = rows_of(sequences), np.array(normal(0, 3, 120, 24)), []
        latents[np.arange(120) >= (rows.positions + rows.lengths)[:, None]] = np.nan
        q, real = normal(1, 60, 2, 24), rows.lengths.sum()
        for rank in range(3):
            own = Rows(rows.starts, rows.lengths, rows.positions - 8 * rank, rows.slots)
            held = (
                latents.reshape(15, 3, 8, 24)[:, rank],
                own,
                np.arange(15, dtype=np.int32).reshape(3, 5),
            )
            parts.append(attend(q, *held, 16, 0.3, backend, schedule, 3))
        outputs, log_sums = (np.stack(x) for x in zip(*parts, strict=True))
        whole = latents.reshape(45, 8, 24), rows, np.arange(45, dtype=np.int32).reshape(3, 15)
        expected, _ = attend(q, *whole, 16, 0.3, "xla")
        merged, _ = merge(outputs, log_sums[..., None])
        np.testing.assert_allclose(
            np.asarray(merged)[:real], np.asarray(expected)[:real], atol=1e-5, equal_nan=False
        )

    check()


@pytest.mark.parametrize("backend", ["xla", "cpu", "ascend"])
def test_kda_and_its_convolution_in_pieces_give_what_they_give_whole(backend):
    """Pieces of 2 tokens are shorter than the convolution's reach."""

    def mix(backend, layout, rows, x, histories, states):
        own = sequence_parallel.split_rows(layout, rows, len(x))
        piece = sequence_parallel.split_tokens(layout, x, own)
        kernel = partial(convolve, backend=backend)
        y, histories = sequence_parallel.convolve(
            layout, kernel, piece, normal(0, 4, 64), histories, own
        )
        q, k, v, g = jnp.unstack(y.reshape(-1, 4, 2, 8), axis=1)
        inputs = Inputs(
            q,
            k / jnp.linalg.norm(k + 1e-3, axis=-1, keepdims=True),
            v,
            -jax.nn.sigmoid(g - 2),
            jax.nn.sigmoid(g[..., 0]),
        )
        kernel = partial(recur, lower_bound=-5.0, backend=backend, dtype=jnp.float32)
        output, states = sequence_parallel.recur(layout, kernel, inputs, states, own)
        return sequence_parallel.join_tokens(layout, output, own, len(x)), histories, states

    layout = Layout(sp=8)
    in_pieces = on_ranks(layout, partial(mix, backend, layout))
    whole = jax.jit(partial(mix, "xla", Layout()))

    @settings(max_examples=20)
    @given(sequences(9, 5))
    def check(sequences):
        rows = rows_of(sequences)
        arguments = rows, normal(1, 15, 64), normal(2, 4, 3, 64), normal(3, 4, 2, 8, 8)
        for found, expected, size in zip(
            in_pieces(*arguments), whole(*arguments), (rows.lengths.sum(), 4, 4), strict=True
        ):
            for on_rank in np.asarray(found):
                np.testing.assert_allclose(
                    on_rank[:size], np.asarray(expected)[:size], atol=2e-5, equal_nan=False
                )

    check()


@pytest.mark.parametrize("pool", [1, 2])
def test_the_ranks_choose_between_them_what_one_would_choose_even_among_ties(pool):
    def choose(layout, rows, keys):
        ways, table = layout.cp, jnp.arange(36 // layout.cp).reshape(3, -1)
        context = Context(layout, rows, table, 12)
        own = keys.reshape(-1, ways, 4 // pool, 1)[:, context.rank]
        index = Index(jnp.ones((12, 1, 1)), jnp.ones((12, 1)), own, budget=10)
        starts, counts = choose_latents(index, rows, context, 4, "xla")
        places = context.position_of((starts[..., None] + jnp.arange(pool)).reshape(12, -1), 4)
        return jnp.where(jnp.arange(places.shape[1]) < counts[:, None], places, -1)

    layout = Layout(sp=2, tp=2, cp=4)
    spread, alone = on_ranks(layout, partial(choose, layout)), jax.jit(partial(choose, Layout()))

    @settings(max_examples=30)
    @given(sequences(44, 4), st.integers(0, 99))
    def check(sequences, seed):
        arguments = rows_of(sequences), np.round(normal(seed, 144 // pool))
        found = np.concatenate(np.asarray(spread(*arguments)), axis=1)
        for ours, expected in zip(found, np.asarray(alone(*arguments)), strict=True):
            assert sorted(ours[ours >= 0]) == expected[expected >= 0].tolist()

    check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        ("sp=2,tp=4,cp=8,ep=8", "cpu"),
        ("dp=2,sp=3,ep=2,exchange=all_to_all", "xla"),
        ("sp=4,tp=2,cp=4", "cpu"),
    ],
)
def test_batched_cached_and_drafted_replies_that_reach_every_rank_are_one_devices(
    layout, backend, tmp_path
):
    folder, ids = (
        small_checkpoint(tmp_path / "model", num_nextn_predict_layers=1),
        Random(0).choices(range(512), k=1200),
    )
    prompts, params = (
        [ids, ids[:700] + ids[:9], ids[5:7], ids[9:40]],
        SamplingParams(temperature=0, max_tokens=6, logprobs=0),
    )
    options = {"dtype": "float32", "max_model_len": 1300, "max_num_seqs": 4, "prefill_chunk": 101}
    split = LLM(folder, backend, layout=layout, drafts=2, prefix_caching=True, **options)
    del split._engine.runner._decode_shapes[:-1], split._engine.runner._prefill_shapes[:-1]
    found = split.generate(prompts[:1], params) + split.generate(prompts[1:], params)
    assert found[1].cached_tokens >= 512
    for ours, expected in zip(found, LLM(folder, **options).generate(prompts, params), strict=True):
        assert ours == expected
        np.testing.assert_allclose(
            *([x.logprob for x in y.logprobs] for y in (ours, expected)), atol=2e-5
        )


@pytest.mark.slow
def test_under_cp_ranks_hold_an_equal_part_and_what_they_exchange_does_not_grow_with_it(tmp_path):
    folder = small_checkpoint(
        tmp_path / "model", dsa_config={"index_head_dim": 16, "index_topk": 8}
    )
    short, long = (
        LLM(folder, "xla", layout="tp=4,cp=4", max_model_len=n, max_num_seqs=1) for n in (512, 4096)
    )
    cache = long._engine.runner.caches[1]
    for pool in (cache.pages, cache.index_keys):
        assert [x.data.shape[:2] for x in pool.addressable_shards] == [(8, 128)] * 4
    assert compiled_collectives(short) == compiled_collectives(long)
