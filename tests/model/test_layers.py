"""Single mechanisms, against values worked out from their formulas."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from ling_jax import LLM
from ling_jax.kernels.activation import SwiGlu
from ling_jax.kernels.delta_rule.gates import log_decay
from ling_jax.kernels.experts import reference, xla
from ling_jax.kernels.weight import Weight
from ling_jax.models.abstract import abstract_model
from ling_jax.models.registry import parse_config
from tests.support import small_checkpoint, small_config


@pytest.mark.parametrize("form", [xla, reference])
def test_a_swiglu_limit_caps_the_activated_gate_and_holds_up_on_both_sides(form):
    diagonals = [20.0, 20.0], [20.0, -20.0], [1.0, 1.0]  # gate, up and down
    matrices = [Weight(jnp.diag(jnp.array(diagonal))[None]) for diagonal in diagonals]
    arguments = jnp.ones((1, 2)), jnp.zeros((1, 1), int), jnp.ones((1, 1)), matrices
    np.testing.assert_allclose(form.mix_experts(*arguments, SwiGlu(4.0), jnp.float32), [[16, -16]])
    np.testing.assert_allclose(form.mix_experts(*arguments, SwiGlu(), jnp.float32), [[400, -400]])


def test_limits_reach_their_own_layers_and_zero_means_none():
    limits = {"expert_swiglu_limit_list": [0, 0, 4], "share_expert_swiglu_limit_list": [0, 7, 0]}
    model = abstract_model(parse_config(small_config(num_hidden_layers=4, **limits)))
    moes = [layer.mlp for layer in list(model.layers)[1:]]
    found = [(x.experts.activation.limit, x.shared_experts.activation.limit) for x in moes]
    assert found == [(None, 7), (4, None), (None, None)]


def test_an_expert_that_no_token_chose_is_never_computed():
    random = np.random.default_rng(0)
    x, stacks = random.normal(size=(50, 8)), random.normal(size=(3, 6, 8, 8))
    chosen, weights = jnp.asarray(random.choice([1, 1, 1, 4], (50, 2))), jnp.ones((50, 2))
    expected = reference.mix_experts(
        x, chosen, weights, [Weight(s) for s in stacks], SwiGlu(), "float32"
    )
    stacks[:, [0, 2, 3, 5]] = np.nan
    matrices = [Weight(jnp.asarray(stack)) for stack in stacks]
    result = xla.mix_experts(jnp.asarray(x), chosen, weights, matrices, SwiGlu(), jnp.float32)
    np.testing.assert_allclose(result, expected, atol=1e-4, rtol=1e-5, equal_nan=False)


def test_the_bounded_gate_is_a_sigmoid_and_the_unbounded_one_a_softplus():
    a, rate = jnp.full((1, 1, 1), 10.0), jnp.ones(1)
    assert log_decay(a, rate, -5.0).item() == pytest.approx(-5 / (1 + math.exp(-10)), abs=1e-6)
    assert log_decay(a, rate, None).item() == pytest.approx(-10, abs=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"kda_lower_bound": None, "kda_safe_gate": False, "no_kda_lora": False},
        {"tie_word_embeddings": True, "gated_attention_proj_granularity_type": "element_wise"},
    ],
)
def test_prefill_and_decode_follow_one_law_for_other_configs_too(tmp_path, changes):
    llm, ids = LLM(small_checkpoint(tmp_path / "m", **changes), dtype="float32"), list(range(30))
    np.testing.assert_allclose(
        llm.logits(ids, decode_from=0), llm.logits(ids), atol=1e-4, equal_nan=False
    )


def rotate(x, positions, config):
    return abstract_model(config).layers[1].mixer.rope(x, positions)


def score_scale(config):
    return abstract_model(config).layers[1].mixer.scale


def test_yarn_stretches_the_slow_pairs_and_scales_only_the_rotated_channels():
    """With 64 channels, theta 6e6 and 131,072 positions, the ramp runs from pair 13 to pair 21."""
    yarn = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 131072}
    raw = small_config(qk_rope_head_dim=64, rope_theta=6e6, rope_scaling=yarn)
    config = parse_config(raw)
    turned = np.asarray(rotate(jnp.tile(jnp.array([1.0, 0.0]), (1, 1, 32)), jnp.ones(1), config))
    pairs = turned[0, 0, ::2] + 1j * turned[0, 0, 1::2]
    stretch = np.angle(pairs) / 6e6 ** (-np.arange(32) / 32)
    np.testing.assert_allclose(stretch[[0, 13, 17, 21, 31]], [1, 1, 0.75, 0.5, 0.5], rtol=1e-5)
    np.testing.assert_allclose(abs(pairs), 1 + 0.1 * math.log(2), rtol=1e-6)
    assert (config.context_length, score_scale(config)) == (262144, pytest.approx(96**-0.5))

    scaled = parse_config(raw | {"rope_scaling": yarn | {"mscale": 1, "mscale_all_dim": 1}})
    assert score_scale(scaled) == pytest.approx(96**-0.5 * (1 + 0.1 * math.log(2)) ** 2)
