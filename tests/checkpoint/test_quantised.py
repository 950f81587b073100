import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ling_jax import LLM, LingError
from ling_jax.checkpoint.convert import convert_checkpoint
from ling_jax.checkpoint.load import load_checkpoint
from ling_jax.checkpoint.location import locate
from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import parameters
from ling_jax.checkpoint.packed import fold_companions
from ling_jax.checkpoint.shards import find_tensors
from ling_jax.kernels.library import quantise
from ling_jax.kernels.weight import Weight
from ling_jax.models.abstract import abstract_model
from ling_jax.models.registry import read_config
from ling_jax.modules.cache import CacheSize
from sharding import Layout, parse_layout
from sharding.devices import make_mesh
from tests.quantised import CONFIGS, published, release_and_twin
from tests.support import DATA, edit_json, edit_tensors, read_json, small_checkpoint

IDS = list(range(3, 300, 9))
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its experts have two blocks of FP8 each way, and the last are partly filled."""
    sizes = {"hidden_size": 160, "moe_intermediate_size": 192, "num_attention_heads": 8}
    folder = tmp_path_factory.mktemp("plain") / "model"
    return small_checkpoint(folder, **sizes, num_key_value_heads=8, intermediate_size=96)


@pytest.fixture(scope="module")
def releases(source, tmp_path_factory):
    return {x: release_and_twin(source, x, tmp_path_factory.mktemp(x)) for x in CONFIGS}


def weights(folder, backend="xla", layout=None, width=None):
    """By name, loaded but with nothing compiled."""
    layout, config = parse_layout(layout), read_config(folder / "config.json")
    described = abstract_model(config, backend, jnp.float32, layout, make_mesh(layout))
    model = load_checkpoint(locate(folder), described, CacheSize(1, 1), width)
    return {x.name: x.value for x in parameters(model)}


def values(folder, **options):
    held = weights(folder, **options).items()
    return {name: np.float32(x.dequantised() if isinstance(x, Weight) else x) for name, x in held}


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4"])
def test_the_golden_matrices_decode_exactly(format, tmp_path):
    shutil.copy(DATA / "quant.safetensors", tmp_path / "model.safetensors")
    tensors = fold_companions(find_tensors(tmp_path), (128, 128))
    expected = tensors[f"{format}.expected"].read((slice(None),) * 2)
    matrix = tensors[f"{format}.weight"]
    assert matrix.format == format
    for index in ((slice(None),) * 2, (slice(7, 150), slice(31, 70))):
        np.testing.assert_array_equal(matrix.read(index), expected[index])


@pytest.mark.parametrize("release", CONFIGS)
def test_each_release_stays_packed_and_holds_its_twins_values(release, releases, caplog):
    packed, twin = releases[release]
    with caplog.at_level(logging.WARNING):
        held = weights(packed, "cpu")
    assert not caplog.records
    experts, dense = (
        held[f"model.layers.{x}"] for x in ("1.mlp.experts.up_proj", "0.mlp.up_proj.weight")
    )
    formats = {"int4": ("int4", "bfloat16"), "fp4": ("mxfp4", "fp8")}.get(release, ("fp8", "fp8"))
    assert (experts.format, dense.format) == formats and experts.in_panels
    assert rank_bytes(experts) < np.prod(experts.shape) * (1.01 if "fp8" in release else 0.57)
    jax.tree.map(np.testing.assert_array_equal, values(packed, backend="cpu"), values(twin))


@pytest.mark.parametrize(
    ("release", "backend", "layout"),
    [
        ("fp4", "cpu", None),
        ("int4", "xla", None),
        pytest.param("fp4", "ascend", None, marks=slow),
        pytest.param("int4", "pallas", None, marks=slow),
        pytest.param("int4", "cpu", "a3", marks=slow),
        pytest.param("fp8-e8m0", "cpu", "tp=2", marks=slow),
        pytest.param("fp8", "xla", "tp=8", marks=slow),
    ],
)
def test_a_release_gives_its_twins_logits(release, backend, layout, releases):
    packed, twin = releases[release]
    actual = LLM(packed, backend, "float32", layout).logits(IDS, decode_from=30)
    assert abs(actual - LLM(twin, "xla", "float32").logits(IDS)).max() < 5e-5


@pytest.mark.parametrize("release", ["fp8", "fp4", "int4"])
def test_ranks_that_cut_through_blocks_get_the_right_scales(release, releases):
    """With no expert parallelism, each of 8 ranks has 24 of an expert's 192 channels."""
    packed, twin = releases[release]
    experts = weights(packed, layout="tp=8")["model.layers.1.mlp.experts.down_proj"]
    assert experts.scales is not None and experts.block[1] == 8
    jax.tree.map(np.testing.assert_array_equal, values(packed, layout="tp=8"), values(twin))


@pytest.mark.parametrize("is_packed", [True, False])
def test_int4_with_zero_points_holds_its_twins_values(source, tmp_path, is_packed):
    name, random = "model.layers.0.mlp.down_proj.weight", np.random.default_rng(0)
    steps, zeros = (random.integers(-8, 8, (160, n)) for n in (96, 3))
    scales = random.uniform(0.01, 0.1, (160, 3)).astype("f4")

    def pack(x):
        return ((x + 8).reshape(len(x), -1, 8) << np.arange(0, 32, 4)).sum(-1).astype("i4")

    def change(tensors):
        del tensors[name]
        tensors[f"{name}_packed"], tensors[f"{name}_scale"] = pack(steps), scales
        tensors[f"{name}_zero_point"] = pack(zeros.T).T.copy() if is_packed else zeros.astype("i1")

    folder = shutil.copytree(source, tmp_path / "asymmetric")
    edit_tensors(folder, change)
    convert_checkpoint(folder, tmp_path / "converted", "hf", Layout())
    expected = (steps - zeros.repeat(32, 1)).astype("f4") * scales.repeat(32, 1)
    for path, layout in ((folder, None), (folder, "tp=8"), (tmp_path / "converted", None)):
        np.testing.assert_array_equal(values(path, layout=layout)[name], expected)


def test_an_unused_tensor_is_refused_inside_a_layer_that_runs(source, tmp_path, caplog):
    folder, one = shutil.copytree(source, tmp_path / "extra"), np.ones(1, "f4")
    harmless = "value_head.weight", "model.layers.9.x", "model.layers.1.attention.k_scale"
    edit_tensors(folder, lambda tensors: tensors.update(dict.fromkeys(harmless, one)))
    weights(folder)
    assert "does not use tensor" in caplog.text
    rotation = "model.layers.0.mlp.down_proj.R4_input.weight"
    edit_tensors(folder, lambda tensors: tensors.update({rotation: one}))
    with pytest.raises(LingError, match=f"{rotation}, inside a layer that runs"):
        weights(folder)


def test_a_stack_of_mixed_formats_and_a_quantised_router_are_widened(source, tmp_path):
    folder, expected = shutil.copytree(source, tmp_path / "mixed"), {}

    def change(tensors):
        for name, format in ((EXPERT, "mxfp4"), ("model.layers.1.mlp.gate.weight", "int4")):
            parts, expected[format] = published(name, format, tensors.pop(name).shape, 0)
            tensors.update(parts)

    edit_tensors(folder, change)
    held = values(folder)
    np.testing.assert_array_equal(held["model.layers.1.mlp.experts.up_proj"][2], expected["mxfp4"])
    np.testing.assert_array_equal(held["model.layers.1.mlp.gate.weight"], expected["int4"])


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"_zero_point": np.zeros(1, "i1")}, r"zero_point is I8\[1\].*I32\[24, 5\]"),
        ({"_g_idx": np.zeros(160, "i4")}, "weight_g_idx belongs to a kind of int4"),
        ({"_packed": np.zeros((192, 40), "i2")}, r"weight_packed is I16\[192, 40\].*not block FP8"),
        ({"_scale": np.ones((96, 5), "f")}, r"weight_scale has shape \[96, 5\].*needs \[192, 5\]"),
        ({"_scale": None}, f"lacks tensor {EXPERT}"),
    ],
)
def test_an_unknown_or_broken_format_is_refused_by_name(change, fault, releases, tmp_path):
    folder = shutil.copytree(releases["int4"][0], tmp_path / "broken")
    tensors = load_file(folder / "model.safetensors") | {EXPERT + x: y for x, y in change.items()}
    save_file({x: y for x, y in tensors.items() if y is not None}, folder / "model.safetensors")
    with pytest.raises(LingError, match=fault):
        weights(folder)


def test_an_unknown_method_or_width_is_refused(source, tmp_path):
    with pytest.raises(LingError, match="Choose int8 or int4"):
        LLM(source, quantize="int3")
    folder = shutil.copytree(source, tmp_path / "awq")
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(LingError, match='`quant_method` is "awq"'):
        LLM(folder)


@pytest.mark.parametrize(("width", "steps"), [("int8", 127), ("int4", 8)])
def test_quantising_errs_by_half_a_step_and_keeps_zeros(width, steps, instruction_set):
    x = (
        np.random.default_rng(0).standard_normal((40, 96), np.float32)
        * np.logspace(-6, 3, 40)[:, None]
    )
    x = np.float32(x * (np.arange(96) >= 32))
    data, scales = quantise(x, width)
    restored = np.asarray(
        Weight(jnp.asarray(data), jnp.asarray(scales), width, block=(1, 32)).dequantised()
    )
    step = abs(x).reshape(40, 3, 32).max(2).repeat(32, 1) / steps
    assert (abs(restored - x) <= 1.04 * step).all()  # a whole one, at the end of int4's short side
    assert np.mean(abs(restored - x) <= 0.505 * step) > 0.98


def test_quantising_is_the_same_at_load_under_a_layout_and_in_convert(source, tmp_path):
    expected = values(source, width="int4")
    convert_checkpoint(source, tmp_path / "out", "hf", Layout(), "int4")
    assert read_json(tmp_path / "out" / "config.json")["quantization_config"]["width"] == "int4"
    for actual in (values(tmp_path / "out"), values(source, width="int4", layout="tp=4")):
        jax.tree.map(np.testing.assert_array_equal, actual, expected)
    formats = {name: getattr(x, "format", None) for name, x in weights(tmp_path / "out").items()}
    assert formats["model.word_embeddings.weight"] == "bfloat16"
    assert formats["model.layers.1.mlp.experts.up_proj"] == "int4"


@pytest.mark.parametrize("release", ["fp4", pytest.param("int4", marks=slow)])
def test_a_release_goes_to_orbax_and_back_still_packed(release, releases, tmp_path):
    packed, _ = releases[release]
    convert_checkpoint(packed, tmp_path / "orbax", None, Layout())
    convert_checkpoint(tmp_path / "orbax", tmp_path / "back", None, Layout())
    for folder in ("orbax", "back"):
        jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / folder), weights(packed))
