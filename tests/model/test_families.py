"""Every family against its golden fixture, and the real configs as shapes alone."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LLM, SamplingParams
from ling_jax.checkpoint.names import published_shapes
from ling_jax.models.abstract import abstract_model
from ling_jax.models.registry import read_config
from tests.support import DATA


class Fixture(NamedTuple):
    """A checkpoint in tests/data, with an oracle's results in expected.npz."""

    name: str
    tolerance: float = 2e-4
    layout: str = "tp=2,ep=2"


FIXTURES = [
    Fixture("llama", layout="tp=2"),
    Fixture("ling26", layout="tp=8,ep=4"),  # so that each group of its output norm spans two ranks
    Fixture("qwen3_next"),
    Fixture("qwen3_5_moe", layout="tp=4,ep=2"),
    Fixture("qwen3_5", layout="tp=2"),
    Fixture("kimi_linear"),
    Fixture("kimi_k3", 5e-4, "tp=4,ep=2"),  # which also splits each expert's MXFP4 blocks
    Fixture("kimi_k31_composed", 5e-4, "tp=2,ep=2,exchange=all_to_all"),
    Fixture("kimi_k3_vision", 5e-4),
    Fixture("ling3_vl_composed"),
]

# The parameters that each published checkpoint stores, by the name of its config.
STORED_PARAMETERS = {
    "ling-3.0-flash-vl": 124_848_460_496,
    "kimi-linear-48b-a3b": 49_122_681_728,
    "kimi-k3": 2_779_931_837_184,
    "kimi-k3.1-pro": 2_780_110_363_392,
    "smollm2-135m-instruct": 134_515_008,
    "ling-2.6-flash": 107_494_409_216,
    "qwen3-next-80b-a3b": 81_324_862_720,
    "qwen3.5-27b": 27_781_427_952,
    "qwen3.5-35b-a3b": 35_951_822_704,
    "qwen3.5-397b-a17b": 403_397_928_944,
}

each_fixture = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.name)


def load(fixture, backend, layout=None, prefill_chunk=48):
    """The prompts have 137 tokens, so by default they take three steps of one compiled size."""
    options = {"prefill_chunk": prefill_chunk, "max_model_len": 256, "max_num_seqs": 1}
    return LLM(DATA / fixture.name, backend, "float32", layout, **options)


def read_expected(fixture):
    """Returns the oracle's results, and the keywords that pass the prompt's image, if any."""
    expected = np.load(DATA / fixture.name / "expected.npz")
    return expected, {"images": [expected["image"]]} if "image" in expected else {}


def check_logits_and_greedy_tokens(llm, fixture):
    """Prefills the prompt, and then decodes the oracle's reply one token at a time."""
    expected, images = read_expected(fixture)
    prompt, reply = expected["input_ids"], expected["greedy_ids"]
    logits = llm.logits([*prompt, *reply[:-1]], decode_from=len(prompt), **images)
    assert np.abs(logits[: len(prompt)] - expected["logits"]).max() < fixture.tolerance
    assert np.abs(logits[-24:] - expected["greedy_logits"]).max() < fixture.tolerance
    assert logits[-24:].argmax(-1).tolist() == reply.tolist()


@pytest.mark.slow
@each_fixture
def test_cpu_gives_the_oracles_results_from_a_whole_prompt(fixture):
    llm = load(fixture, "cpu", prefill_chunk=256)
    check_logits_and_greedy_tokens(llm, fixture)
    expected, images = read_expected(fixture)
    if not images:
        [output] = llm.generate(
            [expected["input_ids"]], SamplingParams(temperature=0, max_tokens=24)
        )
        assert output.token_ids == expected["greedy_ids"].tolist()


@pytest.mark.slow
@each_fixture
def test_xla_gives_them_under_a_layout_from_a_prompt_in_pieces(fixture):
    check_logits_and_greedy_tokens(load(fixture, "xla", fixture.layout), fixture)


@pytest.mark.slow
@each_fixture
def test_ascend_gives_them_from_a_prompt_in_pieces(fixture):
    before = ascend.launches()
    check_logits_and_greedy_tokens(load(fixture, "ascend"), fixture)
    assert "matmul" in {kernel for kernel, _ in ascend.launches() - before}


def real_config(name):
    """They are their makers', and are not distributed here."""
    path = Path(os.environ.get("LING_FAMILY_CONFIGS", "")) / f"{name}.json"
    if not path.exists():
        pytest.skip(f"set LING_FAMILY_CONFIGS to a folder with {path.name}")
    return read_config(path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), STORED_PARAMETERS.items())
def test_a_real_config_gives_the_stored_parameters_without_allocating(name, count):
    shapes = published_shapes(abstract_model(real_config(name)))
    assert sum(map(math.prod, shapes.values())) == count
