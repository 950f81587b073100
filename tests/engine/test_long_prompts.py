"""What a long prompt costs, and how one that is too long is refused."""

import re

import jax
import numpy as np
import pytest

from ling_jax import LLM, LingError, SamplingParams
from ling_jax.engine import programs
from ling_jax.engine.scheduler import Work
from ling_jax.engine.sequence import Sequence
from ling_jax.models.registry import read_config
from ling_jax.modules.rope import Yarn
from tests.support import DATA, edit_json, small_checkpoint

YARN = {"type": "yarn", "factor": 256, "original_max_position_embeddings": 4096}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("long") / "model")


def working_bytes(llm):
    """Of a prefill step, besides the weights and the caches."""
    runner = llm._engine.runner
    step = runner.pack([[Work(Sequence([1] * 128, 128, 129, slot=0, pages=[0]), 0, 128)]])
    forward = programs.jit_on_each_rank(llm._model, programs.forward)
    if llm.backend == "ascend":
        return forward.compile(runner.stages[0].weights, runner.caches, (step,)).activation_bytes
    analysis = (
        forward.lower(runner.stages[0].weights, runner.caches, (step,)).compile().memory_analysis()
    )
    return (
        analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    )


@pytest.mark.parametrize(
    "backend",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != "cpu")) for x in ("cpu", "xla", "ascend")],
)
def test_a_steps_memory_does_not_grow_with_the_context(folder, backend):
    short, long = (
        working_bytes(LLM(folder, backend, rope_scaling=YARN, max_model_len=n, max_num_seqs=1))
        for n in (4096, 2**20)
    )
    assert long - short < 2**20


def test_a_prompt_past_the_models_context_runs_with_rope_scaling_and_shows_progress(
    folder, capsys, monkeypatch
):
    monkeypatch.setattr("ling_jax.llm.outputs.SECONDS_BETWEEN_LINES", 0)
    prompt, params = np.arange(5000) % 512, SamplingParams(temperature=0, max_tokens=2)
    with pytest.raises(LingError, match="context of 4,096 with rope_scaling") as refusal:
        LLM(folder).generate([prompt], params)
    needed = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))

    llm = LLM(folder, rope_scaling=YARN, max_model_len=5002, max_num_seqs=1)
    assert needed == sum(x.nbytes for x in jax.tree.leaves(llm._engine.runner.caches))
    assert len(llm.generate([prompt], params)[0].token_ids) == 2
    assert re.search(r"(?s)Reading the prompt.*512/5000.*5000/5000", capsys.readouterr().err)


def test_the_option_is_the_configs_own_key(tmp_path):
    path = small_checkpoint(tmp_path / "model") / "config.json"
    text = '{"rope_type": "yarn", "factor": 256.0, "partial_rotary_factor": 0.5}'
    given = read_config(path, text)
    edit_json(path, rope_scaling=YARN)
    assert given == read_config(path) and given.yarn == Yarn(256, 4096)
    assert read_config(path, {"rope_type": "default"}).yarn is None
    assert read_config(path, {"rope_type": "yarn", "factor": 1e30}).context_length == 2**24


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ("yarn", "invalid JSON"),
        ("4", "Give an object"),
        ({"typ": "yarn", "facter": 4}, "an object with a type"),
        ({"type": "linear", "factor": 4}, 'of type "default" or "yarn"'),
        ({"type": "yarn", "factor": 0.5}, "1 or more"),
    ],
)
def test_a_bad_rope_scaling_is_refused(scaling, message):
    with pytest.raises(LingError, match=message):
        read_config(DATA / "config.tiny.json", scaling)


def test_caches_that_memory_cannot_hold_are_refused_with_their_bytes(folder, monkeypatch):
    monkeypatch.setattr("ling_jax.checkpoint.memory.available_bytes", lambda: 2**26)
    with pytest.raises(LingError, match=r"\(167,\d{3},\d{3} bytes\) for its caches.*max_model_len"):
        LLM(folder, rope_scaling=YARN, max_model_len=2**20, max_num_seqs=1)
