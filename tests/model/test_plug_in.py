"""A family from another package generates, is served and is planned."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from flax import nnx

import ling_jax
from ling_jax import LLM, LingError, SamplingParams
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.models import registry
from ling_jax.modules import Linear
from tests.server.conftest import in_this_process
from tests.support import ROOT, read_json

EXAMPLE = ROOT / "examples" / "toy_family"
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def family():
    yield ling_jax.register_model(runpy.run_path(str(EXAMPLE / "toy_family.py"))["FAMILY"])
    registry._families.cache_clear()


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy") / "model"
    ling_jax.save_model(ling_jax.create_model(EXAMPLE / "config.json", rngs=nnx.Rngs(0)), folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEMO_FOLDER / name, folder)
    return folder


@pytest.fixture
def installed(tmp_path):
    """A folder that holds the example as pip would install it, from its own pyproject.toml."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    [(group, entries)] = project["entry-points"].items()
    metadata = tmp_path / "site" / "toy-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    shutil.copy(EXAMPLE / "toy_family.py", metadata.parent)
    return metadata.parent


def test_the_example_is_short():
    assert len((EXAMPLE / "toy_family.py").read_text().splitlines()) < 100


@pytest.mark.parametrize("layout", [None, pytest.param("dp=2,tp=2", marks=pytest.mark.slow)])
def test_the_engine_gives_what_the_plain_module_does_and_serves_it(folder, layout):
    llm = LLM(folder, "xla", "float32", layout, prefill_chunk=32, max_num_seqs=2)
    prompts = [list(range(40)), [7, 8, 9], [5] * 11]  # the third reuses a slot
    outputs = llm.generate(prompts, GREEDY)
    ids = np.zeros((3, 46), int)
    for row, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        ids[row, : len(prompt) + 6] = prompt + output.token_ids
    known = len(Tokenizer.from_file(folder / "tokenizer.json").known_ids)
    chosen = np.asarray(ling_jax.load_model(folder)(ids))[..., :known].argmax(-1)
    for row, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        assert chosen[row, len(prompt) - 1 :][:6].tolist() == output.token_ids

    with in_this_process(llm) as api:
        served = api.complete(
            prompts[1], temperature=0, max_tokens=6, extra_body={"ignore_eos": True}
        )
    assert served.choices[0].text == outputs[1].text


@pytest.mark.slow
def test_an_entry_point_reaches_the_command_line(folder, installed):
    def run(command, *arguments):
        path = os.pathsep.join([str(installed), os.environ.get("PYTHONPATH", "")])
        line = [sys.executable, "-m", f"ling_jax.{command}", *map(str, arguments), "--json"]
        options = {"env": os.environ | {"PYTHONPATH": path}, "cwd": ROOT, "check": True}
        return json.loads(subprocess.run(line, capture_output=True, **options).stdout)

    reply = run("generate", "--model", folder, "--backend", "ascend", "--max-tokens", 3, "Hello")
    assert len(reply["token_ids"]) == 3
    assert 0 < reply["modelled"]["token_ms"] < reply["modelled"]["first_token_ms"]
    plan = run("plan", folder, "--layout", "tp=2", "--context", 256, "--batched-tokens", 64)
    assert plan["memory"]["kda_state_bytes_per_sequence"] == 2 * 32 * 4  # layers, channels, bytes
    assert plan["modelled"]["decode_step"]["parts_ms"]["running_mean"] > 0


def test_a_mixer_that_was_not_written_for_sequence_parallelism_is_refused_under_it(folder):
    with pytest.raises(LingError, match=r"RunningMean cannot .* sp=2"):
        LLM(folder, "xla", layout="sp=2")


def test_an_architecture_belongs_to_one_family(family):
    with pytest.raises(LingError, match="LlamaForCausalLM already belongs to the family Llama"):
        ling_jax.register_model(replace(family, architectures=("LlamaForCausalLM",)))


def test_a_familys_own_mistakes_are_explained(family, monkeypatch):
    def create(**changes):
        monkeypatch.setitem(registry._families(), "Toy", replace(family, **changes))
        return LLM(EXAMPLE, "xla")

    def with_an_unknown_axis(config, rngs):
        model = family.build(config, rngs=rngs)
        model.extra = Linear(4, 4, axes=("channels", None), rngs=rngs)
        return model

    with pytest.raises(LingError, match=r"'channels'.*one of heads"):
        create(build=with_an_unknown_axis)
    with pytest.raises(LingError, match="tuples in place of lists"):
        create(parse_config=lambda keys: replace(family.parse_config(keys), eos_token_ids=[1]))


def test_a_broken_plug_in_is_named_and_troubles_no_other_family(installed, monkeypatch):
    (installed / "toy_family.py").write_text("import a_missing_package")
    monkeypatch.syspath_prepend(installed)
    shipped = {name: x for name, x in registry._families().items() if name != "Toy"}
    monkeypatch.setattr(registry, "_families", lambda: shipped)
    with pytest.raises(LingError, match=r"toy_family:FAMILY, failed to load.*a_missing_package"):
        registry.read_config(EXAMPLE / "config.json")
    assert registry.parse_config(read_json(DEMO_FOLDER / "config.json")).family == "Ling-3.0"
