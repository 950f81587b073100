"""W8A8 checkpoints: those of ModelSlim and compressed-tensors, and those that are made here."""

import logging
import shutil
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ling_jax import LLM, LingError, load_model, save_model
from ling_jax.checkpoint.convert import convert_checkpoint
from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import parameters
from ling_jax.checkpoint.synthetic import write_random_checkpoint
from ling_jax.checkpoint.weights import describe_weights
from ling_jax.models.abstract import abstract_model
from ling_jax.models.registry import read_config
from ling_jax.planner.formats import FORMATS, pack_weights, packed_bytes
from sharding import Layout
from sharding.devices import make_mesh
from tests.checkpoint.test_quantised import weights
from tests.support import DATA, edit_json, read_json, relative_error, small_checkpoint
from tests.w8a8 import Qwen3Moe

MODELSLIM = DATA / "w8a8" / "modelslim"
COMPRESSED = DATA / "w8a8" / "compressed-tensors"
DESCRIPTION = "quant_model_description.json"
STATIC = "model.layers.0.self_attn.q_proj"
DYNAMIC = "model.layers.0.mlp.up_proj"
slow = pytest.mark.slow


def logits(folder, ids, backend="xla", layout=None, **options):
    return LLM(folder, backend, "float32", layout, **options).logits(ids)


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, weights(first), weights(second))


def changed(source, tmp_path, tensors=None, kinds=None):
    """Returns a copy with some tensors and their kinds replaced. None removes a tensor."""
    folder = shutil.copytree(source, tmp_path / "changed")
    [file] = folder.glob("*.safetensors")
    stored = load_file(file) | (tensors or {})
    save_file({name: x for name, x in stored.items() if x is not None}, file)
    if kinds:
        edit_json(folder / DESCRIPTION, **kinds)
    return folder


def declare(folder, **changes):
    declared = read_json(folder / "config.json").get("quantization_config", {})
    edit_json(folder / "config.json", quantization_config=declared | changes)


def group(target="Linear", **inputs):
    activations = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True} | inputs
    return {"targets": [target], "weights": {"num_bits": 8}, "input_activations": activations}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("plain") / "model"
    write_random_checkpoint(read_json(DATA / "qwen3_moe" / "config.json") | sizes, folder)
    return folder


@pytest.mark.parametrize(
    ("backend", "layout", "ways", "expert_ways"),
    [
        pytest.param("cpu", None, 1, 1, marks=slow),
        ("xla", "tp=2", 2, 2),
        pytest.param("ascend", None, 1, 1, marks=slow),
        pytest.param("ascend", "tp=2,ep=2", 2, 1, marks=slow),
        pytest.param("pallas", None, 1, 1, marks=slow),
        pytest.param("cpu", "dp=2,tp=2,ep=2", 2, 1, marks=slow),
        pytest.param("xla", "tp=2,partitioner=auto", 2, 2, marks=slow),
    ],
)
def test_logits_are_those_of_numpy_quantising_alike(backend, layout, ways, expert_ways, plain):
    stored = read_json(plain / "config.json"), load_file(plain / "model.safetensors")
    reference = Qwen3Moe(*stored, ways, expert_ways)
    for seed in count():  # until float32's noise cannot round any value the other way
        ids = np.random.default_rng(seed).integers(128, size=6).tolist()
        expected = reference.logits(ids)
        if reference.tie_distance > 2e-4:
            break
    assert abs(logits(plain, ids, backend, layout, quantize="w8a8") - expected).max() < 2e-5
    # Quantising in another way would be noticed.
    assert abs(Qwen3Moe(*stored, 3 - ways).logits(ids) - expected).max() > 5e-4


@pytest.mark.parametrize(
    ("folder", "backend", "layout"),
    [
        (MODELSLIM, "cpu", "tp=2"),
        (COMPRESSED, "xla", None),
        pytest.param(MODELSLIM, "ascend", "tp=2", marks=slow),
        pytest.param(MODELSLIM, "xla", "tp=4,partitioner=auto", marks=slow),
        pytest.param(COMPRESSED, "pallas", "tp=4", marks=slow),
    ],
)
def test_a_quantisers_own_folder_gives_its_logits(folder, backend, layout, caplog):
    """Every matrix whose inputs are split is static or float, so the layout changes nothing."""
    expected = np.load(folder / "expected.npz")
    with caplog.at_level(logging.WARNING):
        found = logits(folder, expected["ids"].tolist(), backend, layout)
    assert abs(found - expected["logits"]).max() < 5e-5
    assert not caplog.records


@slow
@pytest.mark.parametrize(("backend", "layout"), [("cpu", "a3"), ("ascend", "a2")])
def test_a_ling_stays_close_to_its_float_self(backend, layout, tmp_path):
    sizes = {"hidden_size": 160, "moe_intermediate_size": 192, "num_attention_heads": 8}
    folder = small_checkpoint(tmp_path / "ling", **sizes, num_key_value_heads=8)
    ids = list(range(3, 300, 27))
    found = logits(folder, ids, backend, layout, quantize="w8a8")
    assert 1e-4 < relative_error(found, logits(folder, ids)) < 0.05


def test_convert_writes_compressed_tensors_with_the_values_of_quantising_at_load(plain, tmp_path):
    convert_checkpoint(plain, tmp_path / "out", "hf", Layout(), "w8a8")
    declared = read_json(tmp_path / "out" / "config.json")["quantization_config"]
    assert (declared["quant_method"], declared["format"]) == ("compressed-tensors", "int-quantized")
    assert declared["ignore"] == ["model.layers.1.mlp.gate", "lm_head"]
    for layout in (None, "tp=2"):
        held = weights(tmp_path / "out", layout=layout), weights(plain, "xla", layout, "w8a8")
        jax.tree.map(np.testing.assert_array_equal, *held)


def test_the_planner_describes_and_counts_w8a8_as_it_is_loaded(plain):
    layout = Layout(tp=2)
    model = abstract_model(
        read_config(plain / "config.json"), layout=layout, mesh=make_mesh(layout)
    )
    describe_weights(model)
    pack_weights(model, FORMATS["w8a8"])
    held = weights(plain, "xla", "tp=2", "w8a8")
    for parameter in parameters(model):
        loaded = held[parameter.name]
        types = jax.tree.map(lambda x: f"{x.dtype}{x.shape}", [parameter.value, loaded])
        assert types[0] == types[1]
        assert packed_bytes(parameter, model, FORMATS["w8a8"]) == rank_bytes(loaded)


@slow
@pytest.mark.parametrize("source", [MODELSLIM, COMPRESSED])
def test_a_quantisers_folder_goes_to_orbax_and_back_unchanged(source, tmp_path):
    convert_checkpoint(source, tmp_path / "orbax", None, Layout())
    convert_checkpoint(tmp_path / "orbax", tmp_path / "back", None, Layout())
    for name in ("orbax", "back"):
        assert_same_weights(tmp_path / name, source)


@slow
def test_each_expert_keeps_its_static_scale_through_layouts_and_orbax(plain, tmp_path):
    convert_checkpoint(plain, tmp_path / "dynamic", "hf", Layout(), "w8a8")
    experts = [f"model.layers.1.mlp.experts.{n}.down_proj" for n in range(8)]
    scales = {f"{x}.input_scale": np.array(n + 1, "f2") for n, x in enumerate(experts)}
    zeros = {f"{x}.input_zero_point": np.array([-n], "i1") for n, x in enumerate(experts)}
    folder = changed(tmp_path / "dynamic", tmp_path, scales | zeros)
    static = group(r"re:.*experts\.\d+\.down", strategy="tensor", dynamic=False, symmetric=False)
    declare(folder, config_groups={"a": group(), "b": static})
    convert_checkpoint(folder, tmp_path / "orbax", None, Layout())
    for each in (folder, tmp_path / "orbax"):
        held = weights(each, layout="tp=4,ep=2")
        down = held["model.layers.1.mlp.experts.down_proj"]
        numbers = np.broadcast_to(np.arange(8)[:, None, None], (8, 1, 2))
        np.testing.assert_array_equal(down.inputs.scale, numbers + 1)
        np.testing.assert_array_equal(down.inputs.zero_point, -numbers)
        halves = np.asarray(down.data).view("i1").reshape(8, 64, 2, 32)
        np.testing.assert_array_equal(down.inputs.row_sums, halves.sum(-1))
        assert held["model.layers.1.mlp.experts.up_proj"].inputs.is_default


def test_a_saved_model_keeps_the_biases_that_smoothing_added(tmp_path):
    save_model(load_model(MODELSLIM), tmp_path / "saved")
    name = "model.layers.1.input_layernorm.bias"
    np.testing.assert_array_equal(weights(tmp_path / "saved")[name], weights(MODELSLIM)[name])


def test_the_older_savers_files_read_the_same(tmp_path):
    """They have other names, one file, float scales, and each smoothed norm twice."""
    stored = load_file(next(MODELSLIM.glob("*.safetensors")))
    twice = {"model.layers.0.input_layernorm.module.weight": np.ones(32, "f")}
    scales = {f"{STATIC}.deq_scale": stored[f"{STATIC}.deq_scale"].astype("i4").view("f")}
    folder = changed(MODELSLIM, tmp_path, twice | scales, dict.fromkeys(twice, "W8A8"))
    next(folder.glob("*.index.json")).unlink()
    next(folder.glob("*.safetensors")).rename(folder / "quant_model_weight_w8a8.safetensors")
    (folder / DESCRIPTION).rename(folder / "quant_model_description_w8a8.json")
    declare(folder, model_quant_type="W8A8")
    assert_same_weights(folder, MODELSLIM)


@pytest.mark.parametrize(("kind", "format"), [("W8A16", "int8"), ("W8A8_MIX", "w8a8")])
def test_modelslims_other_int8_kinds(kind, format, tmp_path):
    folder = changed(MODELSLIM, tmp_path, kinds={f"{DYNAMIC}.weight": kind})
    held = weights(folder)[f"{DYNAMIC}.weight"]
    assert held.format == format and held.inputs.is_default


@pytest.mark.parametrize(
    ("tensors", "kinds", "fault"),
    [
        ({}, {f"{DYNAMIC}.weight": "W4A8_DYNAMIC"}, "up_proj.weight is of ModelSlim's W4A8_DYN"),
        ({f"{STATIC}.heads_rotation": np.eye(4)}, {}, "heads_rotation is of ModelSlim's online"),
        ({f"{STATIC}.deq_scale": None}, {}, "there is no tensor .*q_proj.deq_scale"),
        ({f"{STATIC}.input_scale": np.ones(32, "f")}, {}, r"input_scale has shape \[32\]"),
        ({f"{STATIC}.input_scale": np.zeros(1, "f")}, {}, "input_scale is not a positive"),
        ({f"{STATIC}.input_offset": np.full(1, 0.5, "f")}, {}, "input_offset is not a whole"),
        ({f"{DYNAMIC}.weight_offset": np.ones(64, "f")}, {}, "asymmetric weights are not"),
        ({f"{DYNAMIC}.weight_scale": np.ones((64, 2), "f")}, {}, "a scale for each 16 inputs"),
        ({"model.layers.0.mlp.down_proj.bias": np.ones(32, "f")}, {}, "cannot take a bias"),
    ],
)
def test_what_modelslim_wrote_and_cannot_run_is_refused_by_name(tensors, kinds, fault, tmp_path):
    with pytest.raises(LingError, match=fault):
        weights(changed(MODELSLIM, tmp_path, tensors, kinds))


def test_modelslims_weights_without_their_description_are_named(tmp_path):
    folder = changed(MODELSLIM, tmp_path)
    (folder / DESCRIPTION).unlink()
    with pytest.raises(LingError, match=f"ModelSlim's tensors, but no {DESCRIPTION}"):
        weights(folder)


ROTATION = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("tensors", "declared", "fault"),
    [
        ({f"{STATIC}.input_scale": None}, {}, "there is no tensor .*q_proj.input_scale"),
        ({f"{STATIC}.weight_zero_point": np.ones(32, "i1")}, {}, "belongs to a kind of int8"),
        ({f"{DYNAMIC}.input_zero_point": np.ones(1, "i1")}, {}, "says that inputs are symmetric"),
        ({}, {"config_groups": {"a": group(num_bits=4)}}, "`num_bits` is 4"),
        ({}, {"config_groups": {"a": group(strategy="group")}}, '`strategy` is "group"'),
        ({}, {"config_groups": {"a": group("re:("), "W8A16": ["x"]}}, "'re:.' is invalid"),
        ({}, {"transform_config": ROTATION}, "rotates activations at run time, in R4"),
    ],
)
def test_compressed_tensors_that_cannot_run_are_refused_by_name(tensors, declared, fault, tmp_path):
    folder = changed(COMPRESSED, tmp_path, tensors)
    declare(folder, **declared)
    with pytest.raises(LingError, match=fault):
        weights(folder)


def test_the_config_decides_whether_int8_weights_quantise_their_inputs(tmp_path):
    folder = changed(COMPRESSED, tmp_path, {f"{STATIC}.weight_zero_point": np.zeros((32, 1), "i1")})
    declare(folder, config_groups={"a": group(symmetric=False), "W8A16": [DYNAMIC]})
    held = weights(folder)
    inputs = held[f"{STATIC}.weight"].inputs
    assert inputs.scale is None and inputs.row_sums is not None
    assert held[f"{DYNAMIC}.weight"].format == "int8"


@pytest.mark.parametrize("shape", [(64, 1), (64,), ()])
def test_fp8_with_a_scale_for_each_row_or_for_the_matrix(shape, plain, tmp_path):
    random = np.random.default_rng(0)
    codes = random.standard_normal((64, 64)).astype(jnp.float8_e4m3fn)
    scales = np.array(random.uniform(1, 2, shape), jnp.bfloat16)
    parts = {f"{DYNAMIC}.weight": codes, f"{DYNAMIC}.weight_scale": scales}
    folder = changed(plain, tmp_path, parts)
    convert_checkpoint(folder, tmp_path / "again", "hf", Layout())
    held = weights(tmp_path / "again", "cpu")[f"{DYNAMIC}.weight"]
    assert held.format == "fp8" and held.in_panels
    expected = np.float32(codes) * np.float32(scales).reshape(-1, 1)
    np.testing.assert_array_equal(held.dequantised(), expected)
