import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
from flax import nnx

from ling_jax import LLM, LingError
from ling_jax.checkpoint import load, memory
from tests.support import DATA, edit_json, edit_tensors, read_json, small_checkpoint

EXPERT = "model.layers.1.mlp.experts.7.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return small_checkpoint(tmp_path / "model")


@pytest.fixture
def refused(monkeypatch):
    """Checks that loading fails with a message, and before any weight is read."""
    monkeypatch.setattr(load, "load_weights", lambda *_: pytest.fail("weights were read"))

    def check(model, message):
        with pytest.raises(LingError, match=message):
            LLM(model)

    return check


def weights(model, **options):
    return [np.asarray(x) for x in jax.tree.leaves(nnx.state(LLM(model, **options)._model))]


def assert_same_weights(a, b):
    for x, y in zip(weights(a), weights(b), strict=True):
        np.testing.assert_array_equal(x, y)


def test_shards_load_the_same_as_one_file(folder, tmp_path):
    sharded = small_checkpoint(tmp_path / "sharded", shard_bytes=100_000)
    assert len(list(sharded.glob("*.safetensors"))) > 3
    assert_same_weights(folder, sharded)


def test_the_index_says_which_copy_of_a_tensor_counts(folder, tmp_path):
    patched = small_checkpoint(tmp_path / "patched")
    shutil.copy(patched / "model.safetensors", patched / "a.safetensors")
    edit_tensors(patched, lambda tensors: tensors[EXPERT].fill(0))
    weight_map = {EXPERT: "a.safetensors", "model.norm.weight": "model.safetensors"}
    edit_json(patched / "model.safetensors.index.json", weight_map=weight_map)
    assert_same_weights(folder, patched)


def test_float32_tensors_load_too(folder, tmp_path):
    wide = small_checkpoint(tmp_path / "wide")
    edit_tensors(wide, lambda t: t.update({name: x.astype("f") for name, x in t.items()}))
    assert_same_weights(folder, wide)


def test_a_missing_tensor_is_named(folder, refused):
    edit_tensors(folder, lambda tensors: tensors.pop(EXPERT))
    refused(folder, f"lacks tensor {EXPERT}")


def test_a_misshapen_tensor_is_named(folder, refused):
    edit_tensors(folder, lambda tensors: tensors.update({EXPERT: tensors[EXPERT].T.copy()}))
    refused(folder, rf"{EXPERT} has shape \[96, 32\], but config.json implies \[32, 96\]")


def test_a_tensor_of_another_type_is_named(folder, refused):
    edit_tensors(folder, lambda tensors: tensors.update({EXPERT: tensors[EXPERT].astype(np.int8)}))
    refused(folder, f"{EXPERT} is I8")


@pytest.mark.parametrize(
    ("kept", "message"), [(-10, "truncated.*tensor model"), (100, "header"), (0, "header")]
)
def test_a_truncated_file_is_refused(folder, refused, kept, message):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    refused(folder, message)


def test_a_missing_shard_is_named(tmp_path, refused):
    sharded = small_checkpoint(tmp_path / "sharded", shard_bytes=100_000)
    [shard] = sharded.glob("model-00002-*")
    shard.unlink()
    refused(sharded, shard.name)


def test_an_index_cannot_point_outside_its_folder(folder, refused):
    edit_json(folder / "model.safetensors.index.json", weight_map={EXPERT: "../other.safetensors"})
    refused(folder, "not a file of its folder")


def test_a_wrong_path_says_what_is_wanted(folder, refused):
    refused(folder / "config.json", "is a file. Give the folder")
    for name in (folder / "nowhere", "~nobody9/x", "a" * 300):
        refused(name, "There is no folder")
    refused(folder.parent, "Cannot read .*config.json")


def test_a_checkpoint_stripped_of_its_mtp_layer_loads_with_a_warning(folder, caplog):
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    with pytest.raises(LingError, match="has no MTP layer"):
        LLM(folder).mtp_logits([1, 2])
    assert "no tensors for its MTP layer" in caplog.text


def test_a_large_load_shows_its_progress(folder, monkeypatch, capsys):
    monkeypatch.setattr(load, "SMALLEST_WITH_PROGRESS", 0)
    LLM(folder)
    assert "Loading weights" in capsys.readouterr().err


def test_a_containers_limit_counts_as_the_memory(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.available_bytes() == 4000


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub, serving one repository from a folder."""
    remote = small_checkpoint(tmp_path / "remote", shard_bytes=100_000)
    (remote / "modeling.py").write_text("raise SystemExit")
    snapshot = tmp_path / "0123abcd"
    snapshot.mkdir()

    def download(repository, revision, allow_patterns):
        if repository != "owner/model":
            raise OSError("404 Client Error")
        assert revision in (None, snapshot.name)
        for name in allow_patterns:
            if (remote / name).exists():
                shutil.copy(remote / name, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return remote, snapshot


def test_a_hub_id_fetches_the_weights_and_no_code(hub):
    remote, snapshot = hub
    assert_same_weights("owner/model", remote)
    assert not list(snapshot.glob("*.py"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (read_json(DATA / "config.flash.json"), r"needs 237\.\d GiB .* 64\.0 GiB is available"),
        ({"architectures": ["MistralForCausalLM"]}, "runs only .*Ling-3.0"),
    ],
)
def test_config_and_memory_are_checked_before_downloading(
    hub, refused, monkeypatch, config, message
):
    remote, snapshot = hub
    edit_json(remote / "config.json", **config)
    monkeypatch.setattr(memory, "available_bytes", lambda: 64 * 2**30)
    refused("owner/model", message)
    assert not list(snapshot.glob("*.safetensors"))


def test_an_unknown_hub_id_is_refused(hub, refused):
    refused("owner/other", "owner/other is not a local folder.*404")


def test_a_vocabulary_past_the_limit_is_refused_at_once(tmp_path):
    edit_json(small_checkpoint(tmp_path / "model") / "config.json", vocab_size=2**31 - 1)
    with pytest.raises(LingError, match=r"vocab_size.*4194304"):
        LLM(tmp_path / "model")


def test_a_vocabulary_that_the_ranks_do_not_divide_gives_the_logits_of_one_device(tmp_path):
    folder, ids = small_checkpoint(tmp_path / "model", vocab_size=291), [0, 145, 146, 290]
    split, whole = (LLM(folder, "xla", "float32", x).logits(ids) for x in ("tp=2", None))
    assert split.shape == (4, 291) and abs(split - whole).max() < 2e-5
