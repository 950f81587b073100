import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_jax import LingError
from ling_jax.models.registry import parse_config, read_config
from tests.support import DATA, read_json

FLASH = read_json(DATA / "config.flash.json")


def test_ling_2_6_is_told_apart_by_its_architecture():
    with pytest.raises(LingError, match=r"`linear_silu` is true.* Ling-2\.6 defines"):
        parse_config(FLASH | {"architectures": ["BailingMoeV2_5ForCausalLM"]})


def test_integers_serve_as_floats_and_null_switches_a_feature_off():
    changes = {"kda_lower_bound": -5, "routed_scaling_factor": 1, "rope_scaling": None}
    config = parse_config(FLASH | changes | {"q_lora_rank": None, "hidden_size": 2560.0, "new": {}})
    assert (config.kda_lower_bound, config.routed_scaling_factor) == (-5.0, 1.0)
    assert (config.yarn, config.q_lora_rank, repr(config.hidden_size)) == (None, None, "2560")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "\n" + json.dumps(FLASH, indent=2) + "\n\n"
    (tmp_path / "config.json").write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    assert read_config(tmp_path / "config.json") == parse_config(FLASH)


def test_layers_follow_the_pattern_and_a_trailing_group_is_all_mla():
    layers = parse_config(FLASH | {"num_hidden_layers": 8}).mla_layers
    assert layers == (False,) * 5 + (True,) * 3


def test_a_config_that_transformers_saved_again_means_the_same():
    resaved = {key: value for key, value in FLASH.items() if key not in ("n_group", "rope_theta")}
    resaved |= {
        "architectures": ["BailingHybridForCausalLM"],
        "head_dim": 64,
        "linear_head_dim": FLASH["head_dim"],
        "num_expert_group": FLASH["n_group"],
        "rope_parameters": {"rope_type": "default", "rope_theta": FLASH["rope_theta"]},
    }
    assert parse_config(resaved) == parse_config(FLASH)
    override = {"rope_scaling": {"rope_type": "yarn", "factor": 2}}
    assert parse_config(resaved | override) == parse_config(FLASH | override) != parse_config(FLASH)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_act", "gelu"),
        ("score_function", "softmax"),
        ("use_mla_nope", True),
        ("kda_safe_gate", False),
        ("kda_lower_bound", 5),
        ("rope_scaling", {"type": "linear", "factor": 2}),
        ("quantization_config", "fp8"),
        ("n_group", 7),
        ("hidden_size", "2560"),
        ("num_hidden_layers", 10**9),
    ],
)
def test_an_unsupported_value_is_refused_by_name(key, value):
    with pytest.raises(LingError, match=f"`{key}` is .* must be"):
        parse_config(FLASH | {key: value})


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "factor", "rope_theta"]), inner)
    ),
    max_leaves=4,
)


@given(st.sampled_from(sorted(FLASH)), JSON)
def test_any_value_for_any_key_either_loads_or_is_refused_cleanly(key, value):
    try:
        assert parse_config(FLASH | {key: value}).num_hidden_layers > 0
    except LingError as error:
        assert str(error).startswith("config.json")
