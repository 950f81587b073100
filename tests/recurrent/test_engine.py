"""The engine and the layouts serve a model that is one recurrent layer, knowing nothing of it."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import ling_jax
from ling_jax import LLM, SamplingParams
from ling_jax.models import CausalLM, Family, ModelConfig, common_fields, registry
from tests.recurrent.conftest import HIDDEN
from tests.recurrent.oracles import linear, rms, values

pytestmark = pytest.mark.slow
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
CONFIG = {
    "architectures": ["OneLayer"],
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
}


@pytest.fixture(scope="module")
def model(kind):
    def build(config, *, rngs):
        return CausalLM(config, [kind.build(rngs=rngs)], rngs=rngs)

    def parse_config(keys):
        return ModelConfig(**common_fields(keys))

    ling_jax.register_model(
        Family(name="One", architectures=("OneLayer",), parse_config=parse_config, build=build)
    )
    model = ling_jax.create_model(CONFIG, rngs=nnx.Rngs(0))
    model.layers[0] = kind.layer()
    yield model
    registry._families.cache_clear()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent") / "model"
    ling_jax.save_model(model, folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, "cpu", "float32", max_num_seqs=1, prefill_chunk=32, prefix_caching=True)


def tokens(seed, count):
    return np.random.default_rng(seed).integers(64, size=count).tolist()


def assert_is_the_oracles(kind, model, prompt, output):
    x = values(model.embed_tokens.weight)[prompt + output.token_ids[:-1]]
    logits = linear(model.lm_head, rms(kind.oracle(model.layers[0], x)[0]))[len(prompt) - 1 :]
    assert output.token_ids == logits.argmax(-1).tolist()
    found = [x.logprob for x in output.logprobs]
    np.testing.assert_allclose(found, log_softmax(logits, axis=-1).max(-1), atol=1e-4)


def test_a_prefix_hit_restores_the_state_and_the_history(kind, model, llm):
    first, second = tokens(3, 120), tokens(3, 100) + tokens(4, 30)
    llm.generate([first], GREEDY)
    [warm] = llm.generate([second], GREEDY)
    assert warm.cached_tokens == 64
    assert_is_the_oracles(kind, model, second, warm)


def test_a_state_that_turns_to_nan_ends_its_request_and_is_not_kept(kind, model, llm):
    prompt = tokens(9, 70)
    stream, runner = llm.stream(prompt, GREEDY), llm._engine.runner
    while len(stream._generation.token_ids) < 73:
        llm._engine.step()
    [cache] = runner.caches
    poisoned = cache.states.at[stream._generation.slot].set(np.nan)
    runner.stages[0].caches = (
        replace(cache, states=jax.device_put(poisoned, cache.states.sharding)),
    )
    assert (stream.output.finish_reason, len(stream.output.token_ids)) == ("error", 3)
    longer = prompt + stream.output.token_ids + [1, 2]
    [later] = llm.generate([longer], GREEDY)
    assert later.cached_tokens == 64
    assert_is_the_oracles(kind, model, longer, later)


def test_heads_and_tokens_split_among_ranks(kind, model, folder):
    """Lightning's norm groups span two ranks, and the gated delta rule's key heads replicate."""
    llm, prompt = LLM(folder, "cpu", "float32", "sp=2,tp=4", max_num_seqs=1), tokens(5, 27)
    assert_is_the_oracles(kind, model, prompt, llm.generate([prompt], GREEDY)[0])
