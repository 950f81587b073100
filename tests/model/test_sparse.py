"""Sparse attention in the model."""

from functools import cache
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from ling_jax import LLM, LingError, SamplingParams
from ling_jax.kernels.context_parallel import Context
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse.api import index_scores
from ling_jax.kernels.sparse.attention import choose_latents
from ling_jax.models.ling3.config import Dsa
from ling_jax.models.registry import parse_config
from ling_jax.modules.base import configure
from ling_jax.modules.cache import CacheSize, cache_shapes
from ling_jax.modules.indexer import Indexer
from ling_jax.modules.step import Step
from tests.engine.test_engine import set_drafts
from tests.support import DATA, edit_json, edit_tensors, small_checkpoint, small_config

slow = pytest.mark.slow
IDS = Random(0).choices(range(511), k=300)


def dsa(pool, budget=8, **more):
    return {
        "index_n_heads": 4,
        "index_head_dim": 16,
        "index_topk": budget,
        "index_kpool": pool,
    } | more


@pytest.mark.parametrize(
    ("pool", "backend"),
    [(1, "xla"), (4, "xla"), (16, "xla"), (1, "ascend"), pytest.param(16, "ascend", marks=slow)],
)
def test_the_indexers_scores_and_choices_are_those_of_transformers(pool, backend):
    saved = {
        key.partition(".")[2]: x
        for key, x in np.load(DATA / "indexer.npz").items()
        if key.startswith(f"{pool}.")
    }
    indexer = Indexer(24, 16, num_heads=16, head_dim=16, top_k=32, pool=pool, rngs=nnx.Rngs(0))
    configure(indexer, backend)
    for path, variable in nnx.iter_graph(indexer):
        if isinstance(variable, nnx.Param):
            variable.set_value(jnp.asarray(saved[".".join(path)]))
    shapes = cache_shapes(indexer.cache_spec(), CacheSize(slots=1, pages=2), indexer.partitioning)
    cache = jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan), shapes)

    @jax.jit
    def feed(x, q_latent, first, cache):
        zero, table = jnp.zeros(1, jnp.int32), jnp.array([[0, 1]])
        rows = Rows(zero, zero + len(x), zero + first, zero)
        index, recent = indexer.forward(x, q_latent, Step(zero, rows, table), *cache)
        counts = (first + 1 + jnp.arange(len(x))) // pool
        scores = index_scores(index.q, index.weights, index.keys, rows, table, counts, backend)
        context = Context(indexer.partitioning.layout, rows, table, len(x))
        return (scores, *choose_latents(index, rows, context, 128, backend)), (index.keys, recent)

    for first in range(0, 150, 25):  # so that blocks span steps
        results, cache = feed(saved["x"][first:][:25], saved["q_latent"][first:][:25], first, cache)
        for token, (scores, starts, count) in enumerate(
            zip(*map(np.asarray, results), strict=True), first
        ):
            seen, theirs = (token + 1) // pool, saved["chosen"][token]
            np.testing.assert_allclose(scores[:seen], saved["scores"][token, :seen], atol=2e-5)
            ours = (starts[:, None] + np.arange(pool)).ravel()[:count]
            assert ours.tolist() == sorted(theirs[theirs >= 0])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Models of the same weights. With no budget it is dense."""

    @cache
    def load(pool, budget=8, backend="cpu", layout=None, **options):
        folder = tmp_path_factory.mktemp("sparse") / "model"
        small_checkpoint(folder, dsa_config=dsa(pool), num_nextn_predict_layers=1)
        edit_json(folder / "config.json", dsa_config=dsa(pool, budget) if budget else None)
        options = {"max_model_len": 384, "max_num_seqs": 1, "prefill_chunk": 150} | options
        llm = LLM(folder, backend, "float32", layout, **options)
        del llm._engine.runner._prefill_shapes[:-1]  # for less compiling
        return llm

    return load


@pytest.mark.parametrize(("pool", "first"), [pytest.param(1, 8, marks=slow), (4, 11)])
def test_sparse_is_dense_until_the_budget_runs_out(load, pool, first):
    dense = load(pool, None).logits(IDS)
    errors = abs(load(pool).logits(IDS) - dense).max(1)
    assert errors[:first].max() < 1e-5 and errors[first] > 1e-3
    assert abs(load(pool, 300).logits(IDS) - dense).max() < 1e-5


@pytest.mark.parametrize(
    ("pool", "backend", "layout"),
    [
        (4, "cpu", None),
        pytest.param(1, "ascend", "tp=2,cp=2", marks=slow),
        pytest.param(4, "xla", "sp=2,tp=2,cp=4", marks=slow),
    ],
)
def test_cached_decoding_equals_a_full_pass_on_one_device(load, pool, backend, layout):
    decoded = load(pool, 8, backend, layout).logits(IDS[:270], decode_from=250)
    assert abs(decoded - load(pool).logits(IDS[:270])).max() < 2e-5


@pytest.mark.parametrize(("pool", "layout"), [(4, None), pytest.param(1, "sp=2,cp=2", marks=slow)])
@pytest.mark.slow
def test_it_does_so_after_a_prefix_hit_and_rejected_drafts_too(load, pool, layout):
    llm, prompt = load(pool, layout=layout, drafts=3, prefix_caching=True), IDS[:121]
    params = SamplingParams(temperature=0, max_tokens=14, logprobs=0)
    for turn in range(2):  # the second resumes inside a block, where the first ended
        stream, [expected] = llm.stream(prompt, params), load(pool).generate([prompt], params)
        for number in range(20):
            set_drafts(stream, expected, right=number % 3)
            llm._engine.step()
        output = stream.output
        assert (
            0 < output.accepted_tokens < output.drafted_tokens
            and output.cached_tokens == 134 * turn
        )
        whole = jax.nn.log_softmax(
            load(pool).logits(prompt + output.token_ids)[len(prompt) - 1 : -1]
        )
        np.testing.assert_allclose([x.logprob for x in output.logprobs], whole.max(1), atol=2e-5)
        prompt = prompt + output.token_ids + IDS[200:207]


def test_a_checkpoint_with_no_indexer_is_refused_with_that_reason(tmp_path):
    edit_json(small_checkpoint(tmp_path / "model") / "config.json", dsa_config=dsa(1))
    with pytest.raises(LingError, match=r"no indexer among its weights.*Ling-3\.0 has none"):
        LLM(tmp_path / "model")


def test_a_checkpoint_with_some_indexers_is_told_which_layers_to_name(tmp_path):
    folder = small_checkpoint(tmp_path / "model", num_hidden_layers=4, dsa_config={"layers": [4]})
    edit_json(folder / "config.json", dsa_config={})
    with pytest.raises(LingError, match=r"no indexer for layer 2,.*`dsa_config` to \[4\]"):
        LLM(folder)


def test_indexers_load_under_their_published_names_and_the_mtp_layer_may_lack_one(tmp_path):
    def rename(tensors):
        for name in [x for x in tensors if ".indexer." in x]:
            if (tensor := tensors.pop(name)) is not None and ".layers.1." in name:
                tensors[name.replace("attention", "self_attn")] = tensor

    folder = small_checkpoint(tmp_path / "model", dsa_config=dsa(4), num_nextn_predict_layers=1)
    edit_tensors(folder, rename)
    assert LLM(folder)._model.config.dsa.layers == (1,)


def test_layers_count_from_one_and_the_sizes_have_defaults():
    config = small_config(num_hidden_layers=4, dsa_config={"skip_layers": [], "layers": [4.0]})
    assert parse_config(config).dsa == Dsa((3,), 32, 128, 2048, 1)
    assert parse_config(config | {"dsa_config": {}}).dsa.layers == (1, 3)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (True, "null or an object"),
        ({"layers": [1]}, r"a list of MLA layers, counted from 1: any of \[2\]"),
        ({"index_kpool": 3}, "a power of two"),
        ({"index_kpool": 4, "index_topk": 6}, "a multiple of `index_kpool`"),
        ({"index_kpool_always_select_tail": False}, "must be true"),
    ],
)
def test_a_bad_dsa_config_is_refused(values, message):
    with pytest.raises(LingError, match=message):
        parse_config(small_config(dsa_config=values))
