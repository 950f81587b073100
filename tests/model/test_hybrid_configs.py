"""The configs of Qwen3-Next, Qwen3.5, Ling-2.6 and Ling-3.0's successors."""

import math

import pytest

from ling_jax import LLM, LingError
from ling_jax.models.abstract import abstract_model
from ling_jax.models.config import with_rope_scaling, with_settings
from ling_jax.models.registry import parse_config
from tests.support import DATA, read_json


def config_of(name, **changes):
    return parse_config(with_settings(read_json(DATA / name / "config.json"), **changes))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_next", "hidden_act", "gelu"),
        ("qwen3_next", "linear_num_key_heads", 3),
        ("qwen3_next", "partial_rotary_factor", 0.1),
        ("qwen3_next", "use_sliding_window", True),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "layer_types", ["sliding_attention"] * 8),
        ("qwen3_5_moe", "num_experts_per_tok", 17),
        ("ling26", "linear_silu", True),
        ("ling26", "use_qkv_bias", True),
        ("ling26", "group_norm_size", 3),
        ("ling26", "rope_interleave", False),
        ("ling26", "expert_swiglu_limit_list", [0, 4]),
    ],
)
def test_a_value_that_would_be_computed_wrongly_is_refused_by_name(name, key, value):
    with pytest.raises(LingError, match=f"`{key}` is"):
        config_of(name, **{key: value})


@pytest.mark.parametrize(("name", "family"), [("ling26", "Ling-2.6"), ("qwen3_5", "Qwen3.5")])
def test_drafts_are_refused_where_the_mtp_layer_is_skipped(name, family):
    with pytest.raises(LingError, match=f"MTP layer .*{family}'s is skipped.* cannot draft"):
        LLM(DATA / name, drafts=1)


def test_stretching_a_text_config_keeps_its_theta_and_its_partial_rotation():
    raw = read_json(DATA / "qwen3_5" / "config.json")
    raw["text_config"]["rope_parameters"]["partial_rotary_factor"] = 0.5
    config = parse_config(with_rope_scaling(raw, {"rope_type": "yarn", "factor": 4}))
    assert (config.rope_theta, config.rotary_width, config.context_length) == (1e7, 16, 2**20)


def test_heads_past_a_power_of_two_decay_at_the_rates_in_between():
    model = abstract_model(config_of("ling26", num_attention_heads=6, num_hidden_layers=4))
    slopes = [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]
    expected = [slope * (1 - 1 / 3 + 1e-5) for slope in slopes]
    assert model.layers[1].mixer.decay_rates == pytest.approx(expected)


def test_deepseek_yarn_applies_mscale_even_when_it_is_alone():
    scaling = {"type": "deepseek_yarn", "factor": 4, "original_max_position_embeddings": 262144}
    plain = config_of("tiny-shaped", rope_scaling=scaling)
    assert plain.context_length == 2**20
    assert plain.yarn.amplitude == pytest.approx(1 + 0.1 * math.log(4))
    softer = config_of("tiny-shaped", rope_scaling=scaling | {"mscale": 0.5})
    assert softer.yarn.amplitude == pytest.approx(1 + 0.05 * math.log(4))
