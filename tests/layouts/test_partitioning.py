"""What each device really holds, reads and exchanges."""

import math
import re
from functools import cache

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from ling_jax import LLM
from ling_jax.checkpoint.names import parameters
from ling_jax.checkpoint.shards import FlatTensor
from ling_jax.engine import programs
from ling_jax.engine.scheduler import Work
from ling_jax.engine.sequence import Sequence
from tests.support import DATA, small_checkpoint

FLASH = DATA / "flash-shaped"


@cache
def loaded(layout):
    return LLM(FLASH, "xla", "float32", layout, max_model_len=256, max_num_seqs=4)


def by_rank(array):
    return [np.asarray(x.data) for x in sorted(array.addressable_shards, key=lambda x: x.device.id)]


@pytest.mark.parametrize("tp", [2, 4, 8])
def test_each_rank_has_its_own_heads_of_every_tensor_that_goes_by_head(tp):
    stored = load_file(FLASH / "model.safetensors")
    held = {p.name: p.array for p in parameters(loaded(f"tp={tp}")._model)}
    names = [f"{x}_{kind}.weight" for x in "qkv" for kind in ("proj", "conv1d")]
    for name in (*names, "A_log", "dt_bias", "b_proj.weight"):
        name = f"model.layers.0.attention.{name}"
        assert len(np.unique(stored[name])) >= 8
        np.testing.assert_array_equal(by_rank(held[name]), np.split(stored[name], tp))


def test_states_and_histories_are_split_and_tp_copies_the_latents():
    caches = loaded("dp=2,tp=4,ep=8")._engine.runner.caches
    kda, mla = caches[0], caches[5]
    assert (kda.states.shape, by_rank(kda.states)[0].shape) == ((4, 8, 32, 32), (2, 2, 32, 32))
    assert (kda.histories[0].shape, by_rank(kda.histories[0])[0].shape) == ((4, 3, 256), (2, 3, 64))
    assert (mla.pages.shape, by_rank(mla.pages)[0].shape) == ((32, 128, 64), (4, 128, 64))


def test_a_split_tensor_is_read_only_in_slices_and_each_once(monkeypatch):
    reads, read_into = [], FlatTensor.read_into

    def counted(tensor, target, index):
        reads.append((tensor.name, target.size / math.prod(tensor.shape)))
        read_into(tensor, target, index)

    monkeypatch.setattr(FlatTensor, "read_into", counted)
    LLM(FLASH, layout="dp=2,tp=4,ep=2")
    for ending, shares in [
        ("0.attention.q_proj.weight", [1 / 4] * 4),
        ("0.attention.o_proj.weight", [1 / 4] * 4),
        ("2.mlp.experts.9.down_proj.weight", [1 / 2] * 2),
        ("5.attention.kv_a_proj_with_mqa.weight", [1]),
    ]:
        assert [share for name, share in reads if name == f"model.layers.{ending}"] == shares


def compiled_collectives(llm):
    """Each collective of a compiled decode step, with the values in its result."""
    runner = llm._engine.runner
    work = Work(Sequence([1, 2], 1, 2, slot=0, pages=[0]), 1, 1)
    step = runner.pack([[work]] * llm.layout.dp, is_decode=True)
    if llm.backend == "ascend":
        forward = programs.ascend_step(llm._model, programs.forward)
        found = forward.compile(runner.stages[0].weights, runner.caches, (step,)).collectives
        return [(x.kind.replace("_", "-"), math.prod(x.result.shape)) for x in found]
    forward = jax.jit(programs.on_each_rank(llm._model, programs.forward))
    text = forward.lower(runner.stages[0].weights, runner.caches, (step,)).compile().as_text()
    kinds = (
        "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    )
    return [
        (kind, sum(math.prod(map(int, x.split(","))) for x in re.findall(r"\[([\d,]+)\]", result)))
        for result, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text)
    ]


@pytest.mark.parametrize(
    ("layout", "backend", "expected"),
    [
        # One all-reduce for the embedding and two a layer; one all-gather for the logits.
        ("a2", "ascend", {"all-reduce": 5, "all-gather": 1}),
        ("a3", "xla", {"all-reduce": 5, "all-gather": 1, "all-to-all": 2}),
        pytest.param(
            "dp=8,ep=8", "xla", {"all-gather": 2, "reduce-scatter": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_decode_step_uses_its_own_exchange_and_gathers_no_weight_or_cache(
    layout, backend, expected, tmp_path
):
    found = compiled_collectives(LLM(small_checkpoint(tmp_path / "model"), backend, layout=layout))
    kinds = [kind for kind, _ in found]
    assert {kind: kinds.count(kind) for kind in kinds} == expected
    # The widest moves 16 activations of 96 values. One expert's matrix is twice that.
    assert max(values for _, values in found) <= 16 * 97
