"""Parameters that are published fused, stacked or beside tensors that are skipped."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ling_jax
from ling_jax import LingError
from ling_jax.checkpoint.convert import convert_checkpoint
from ling_jax.checkpoint.names import published_shapes
from ling_jax.checkpoint.synthetic import write_random_checkpoint
from sharding import Layout
from tests.checkpoint.test_quantised import values, weights
from tests.quantised import CONFIGS, published
from tests.support import DATA, edit_json, edit_tensors, read_json

MIXER = "model.layers.0.linear_attn."
FUSED = MIXER + "in_proj_qkvz.weight"
SKIPPED = "mtp.", "model.visual.", "model.layers.8."
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One layer. Each of its 2 key heads has 48 rows of q and of k, and 96 of v and of z."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    widths = {"hidden_size": 160, "linear_key_head_dim": 48, "linear_value_head_dim": 32}
    config = read_json(DATA / "qwen3_next" / "config.json") | heads | widths
    folder = tmp_path_factory.mktemp("views") / "plain"
    write_random_checkpoint(config | {"num_hidden_layers": 1, "num_experts": 4}, folder)
    return folder


def quantised_copy(source, release, folder):
    """Returns a copy whose fused projection is quantised, and that projection's values."""
    shutil.copytree(source, folder)
    parts, fused = published(FUSED, release, (576, 160), seed=0)
    edit_tensors(folder, lambda tensors: (tensors.pop(FUSED), tensors.update(parts)))
    edit_json(folder / "config.json", quantization_config=CONFIGS[release])
    return folder, fused


@pytest.mark.parametrize(("release", "layout"), [("fp8", "tp=2"), ("int4", None)])
def test_the_parts_of_a_quantised_tensor_stay_packed(release, layout, source, tmp_path):
    folder, fused = quantised_copy(source, release, tmp_path / release)
    held = weights(folder, layout=layout)
    by_head = np.split(fused.reshape(2, 288, 160), [48, 96, 192], axis=1)
    for part, expected in zip("qkvz", by_head, strict=True):
        weight = held[f"{MIXER}{part}_proj.weight"]
        assert weight.format == release
        np.testing.assert_array_equal(weight.dequantised(), expected.reshape(-1, 160))


@slow
@pytest.mark.parametrize(("release", "width"), [("fp8", "int4"), (None, "w8a8")])
def test_conversions_keep_a_quantised_tensor_fused(release, width, source, tmp_path):
    folder = quantised_copy(source, release, tmp_path / release)[0] if release else source
    convert_checkpoint(folder, tmp_path / "orbax", "orbax", Layout(tp=2), width)
    convert_checkpoint(tmp_path / "orbax", tmp_path / "hf", "hf", Layout())
    assert weights(tmp_path / "hf")[MIXER + "z_proj.weight"].format == (release or width)
    expected = values(folder, width=width)
    jax.tree.map(np.testing.assert_array_equal, values(tmp_path / "orbax", layout="tp=2"), expected)
    jax.tree.map(np.testing.assert_array_equal, values(tmp_path / "hf"), expected)


@pytest.mark.parametrize(
    "name",
    [pytest.param("ling26", marks=slow), pytest.param("qwen3_next", marks=slow), "qwen3_5_moe"],
)
def test_saving_gives_back_the_published_tensors(name, tmp_path, caplog):
    stored = load_file(DATA / name / "model.safetensors")
    model = ling_jax.load_model(DATA / name)
    assert not caplog.records
    assert published_shapes(model) == {name: x.shape for name, x in stored.items()}
    ling_jax.save_model(model, tmp_path / "saved", dtype="bfloat16")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    kept = {name: x for name, x in stored.items() if not name.startswith(SKIPPED)}
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in saved.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in kept.items()
    }


@slow
def test_qwen3_5s_text_model_loads_alone_with_a_tied_head(tmp_path, caplog):
    stored = load_file(DATA / "qwen3_5" / "model.safetensors")
    text = {name.replace("language_model.", ""): x for name, x in stored.items()}
    del text["lm_head.weight"]
    save_file(text, tmp_path / "model.safetensors")
    config = read_json(DATA / "qwen3_5" / "config.json")["text_config"]
    config |= {"architectures": ["Qwen3_5ForCausalLM"], "tie_word_embeddings": True}
    edit_json(tmp_path / "config.json", **config)
    expected = values(DATA / "qwen3_5")
    del expected["lm_head.weight"]
    jax.tree.map(np.testing.assert_array_equal, values(tmp_path), expected)
    assert not caplog.records


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(FUSED), f"lacks tensor {FUSED}\\. "),
        (lambda t: t.update({FUSED: t[FUSED][:-2]}), r"qkvz.* \[574, 160\].* \[576, 160\]"),
    ],
)
def test_a_fault_is_reported_under_the_stored_name(change, message, source, tmp_path):
    edit_tensors(shutil.copytree(source, tmp_path / "copy"), change)
    with pytest.raises(LingError, match=message):
        ling_jax.load_model(tmp_path / "copy")
