from collections import Counter
from dataclasses import replace

import jax
import pytest

from ling_jax import LLM, LingError
from ling_jax.checkpoint.names import parameters
from ling_jax.engine.programs import weights_of
from ling_jax.models.registry import read_config
from ling_jax.planner.formats import FORMATS, packed_bytes
from ling_jax.planner.inputs import Workload, check_inputs, find_deployment
from ling_jax.planner.memory import fit_memory, persistent_memory
from ling_jax.planner.stacks import find_stack
from ling_jax.planner.steps import compile_pass, deployed_model, prefill_passes
from sharding import Layout, ShardingError, parse_layout
from tests.support import DATA, edit_json, read_json, small_checkpoint, small_config

GIB, MIB = 2**30, 2**20


def bytes_on_each_device(arrays):
    held = Counter()
    for shard in (shard for x in jax.tree.leaves(arrays) for shard in x.addressable_shards):
        held[shard.device] += shard.data.nbytes
    return list(held.values())


@pytest.mark.parametrize("layout", ["tp=1", "a3", "dp=2,tp=4,ep=2", "sp=2,tp=2,cp=2,ep=4"])
def test_planned_bytes_are_those_really_on_each_device(layout, tmp_path):
    dsa = {"index_kpool": 4, "index_topk": 16} if "cp" in layout else None
    folder = small_checkpoint(tmp_path / "model", num_nextn_predict_layers=1, dsa_config=dsa)
    llm = LLM(folder, layout=layout, max_model_len=300, max_num_seqs=5)
    workload = Workload(context=300, concurrency=5, batched_tokens=16)
    deployment = find_deployment(str(folder), llm.layout)
    plan = persistent_memory(deployment, workload, workload.sequences(llm.layout))
    caches = plan.kda_state + plan.convolution_history + plan.latent_cache + plan.mtp_latent_cache
    caches, devices = caches + plan.index_cache, llm.layout.devices
    assert bytes_on_each_device(llm._engine.runner.caches) == [caches] * devices
    assert (
        bytes_on_each_device(weights_of(llm._model)) == [plan.weights + plan.mtp_weights] * devices
    )


def test_drafts_take_the_memory_of_the_stack_that_is_named(tmp_path):
    folder = small_checkpoint(tmp_path / "model", num_nextn_predict_layers=1)
    llm = LLM(folder, max_model_len=300, max_num_seqs=5, drafts=3)
    vendor = find_deployment(str(folder), Layout())
    own = replace(vendor, stack=find_stack("ling-jax"))
    ours, theirs = (persistent_memory(x, Workload(300, 5, drafts=3), 5) for x in (own, vendor))
    caches = ours.total - ours.weights - ours.mtp_weights
    assert bytes_on_each_device(llm._engine.runner.caches) == [caches]
    assert theirs.rollback == 3 * (theirs.kda_state + theirs.convolution_history) != ours.rollback


def test_flash_under_tp_8():
    deployment = find_deployment("flash", parse_layout("a2"))
    plain, held = (persistent_memory(deployment, Workload(drafts=n), 32) for n in (0, 1))
    assert plain.weights == pytest.approx(29 * GIB, rel=0.01)
    assert plain.latent_cache == 32 * 131072 * 8064
    assert plain.kda_state == 32 * 8.75 * MIB
    assert plain.convolution_history == 32 * 35 * 3 * 3 * 512 * 4
    assert (plain.mtp_weights, plain.rollback) == (0, 0)

    assert held.weights + held.mtp_weights == pytest.approx(30 * GIB, rel=0.01)
    assert held.latent_cache + held.mtp_latent_cache == 32 * 131072 * 9216
    assert held.rollback == held.kda_state + held.convolution_history
    assert plain.total > 0.85 * 64 * GIB


def test_activations_are_the_buffer_plan_and_the_most_sequences_just_fit():
    deployment = find_deployment(str(DATA / "qwen3"), Layout())
    deployment = replace(deployment, config=replace(deployment.config, num_hidden_layers=1))
    workload = Workload(context=128, concurrency=1, batched_tokens=32, drafts=0)
    fit = fit_memory(deployment, workload)
    [prefill] = prefill_passes(Layout(), workload, 32, position=0)
    assert fit.rank_bytes.activations == compile_pass(deployment, prefill).activation_bytes
    assert fit.fits and fit.max_concurrency == 32

    def with_room_for(size):
        fit = fit_memory(deployment, replace(workload, memory_share=size / (64 * GIB)))
        return fit.fits, fit.max_concurrency

    assert with_room_for(fit.total_bytes - 1) == (False, 0)
    assert with_room_for(fit.total_bytes) == (True, 1)
    assert with_room_for(fit.total_bytes + fit.rank_bytes.latent_cache) == (True, 2)


@pytest.mark.parametrize("name", ["flash", "tiny"])
def test_a_preset_is_the_published_config(name):
    assert find_deployment(name, Layout()).config == read_config(DATA / f"config.{name}.json")


@pytest.mark.parametrize(
    ("weights", "published"), [("bfloat16", 254.97e9), ("int4", 77.0e9), ("fp4", 65.54 * GIB)]
)
def test_a_format_takes_what_its_release_does(weights, published):
    deployment = find_deployment("flash", Layout())
    model = deployed_model(deployment)
    total = sum(packed_bytes(x, model, FORMATS[weights]) for x in parameters(model))
    routers_widened = 41 * 512 * 2560 * 2
    assert total - routers_widened == pytest.approx(published, rel=1e-3)


def test_a_layout_that_cuts_quantised_blocks_is_refused_with_one_that_does_not():
    deployment = find_deployment("flash", Layout(tp=8), weights="fp8")
    with pytest.raises(ShardingError, match=r"6 quantised blocks of 128.*can: tp=8,ep=4;"):
        check_inputs(deployment, Workload())
    check_inputs(replace(deployment, weights="int4"), Workload())


def test_a_config_declares_its_own_format(tmp_path):
    path, config = tmp_path / "config.json", read_json(DATA / "config.tiny.json")
    edit_json(path, **config, quantization_config={"quant_method": "compressed-tensors"})
    assert find_deployment(str(path), Layout()).weights == "int4"
    edit_json(path, quantization_config={"quant_method": "awq"})
    with pytest.raises(LingError, match=r"'awq'\. Choose bfloat16, fp8"):
        find_deployment(str(path), Layout())


def test_an_eight_bit_compressed_tensors_checkpoint_is_not_planned_as_int4(tmp_path):
    def declared(inputs=None, **weights):
        groups = {"group_0": {"weights": weights, "input_activations": inputs}}
        quantisation = {"quant_method": "compressed-tensors", "config_groups": groups}
        edit_json(tmp_path / "config.json", **small_config(), quantization_config=quantisation)
        return find_deployment(str(tmp_path), parse_layout(None)).weights

    assert declared(num_bits=4, type="int") == "int4"
    assert declared({"num_bits": 8}, num_bits=8, type="int") == "w8a8"
    with pytest.raises(LingError, match="compressed-tensors float8"):
        declared(num_bits=8, type="float")
