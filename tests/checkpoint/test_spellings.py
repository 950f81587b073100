"""The same weights, stored in the other ways that transformers accepts, load the same."""

import shutil

import numpy as np
import pytest

import ling_jax
from ling_jax.checkpoint.names import parameters
from tests.support import DATA, edit_json, edit_tensors

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def weights(folder, layout=None):
    return {
        x.name: np.asarray(x.array) for x in parameters(ling_jax.load_model(folder, layout=layout))
    }


def fuse_experts(tensors):
    def stack(projection):
        names = (f"model.layers.1.mlp.experts.{n}.{projection}.weight" for n in range(8))
        return np.stack([tensors.pop(name) for name in names])

    fused = np.concatenate([stack("gate_proj"), stack("up_proj")], axis=1)
    tensors["model.layers.1.mlp.experts.gate_up_proj"] = fused
    tensors["model.layers.1.mlp.experts.down_proj"] = stack("down_proj")


def add_frequencies(tensors):
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("name", "change", "layout"),
    [
        ("qwen3_moe", fuse_experts, None),
        ("qwen3_moe", fuse_experts, "tp=4,ep=2"),
        ("llama3", add_frequencies, None),
        ("qwen3", lambda t: t.update({HEAD: t[EMBEDDING].copy()}), None),
        ("qwen3", lambda t: t.update({HEAD: t.pop(EMBEDDING)}), None),
    ],
)
def test_another_spelling_gives_the_same_weights_quietly(name, change, layout, tmp_path, caplog):
    edit_tensors(shutil.copytree(DATA / name, tmp_path / "copy"), change)
    np.testing.assert_equal(weights(tmp_path / "copy", layout), weights(DATA / name))
    assert not caplog.records


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path, caplog):
    folder = shutil.copytree(DATA / "llama3", tmp_path / "copy")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_equal(weights(folder), weights(DATA / "llama3"))
    assert "not tied" in caplog.text
