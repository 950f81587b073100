"""Files that the release wrote open whole, and give the values that they gave then."""

import json
import runpy
from dataclasses import asdict

import numpy as np
import pytest
from safetensors.numpy import load_file

import ascend_xla_backend as ascend
from ling_jax import LLM
from sharding import find_topology
from tests.release.compare import json_breaks, only_keys_of
from tests.release.support import RELEASE, released, run, run_json, unpack

slow = pytest.mark.slow


def load(folder):
    return LLM(folder, "xla", "float32", max_model_len=64, max_num_seqs=1)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        pytest.param("orbax", "plain", marks=slow),
        pytest.param("orbax-int8", "int8", marks=slow),
        ("orbax-int4", "int4"),
        pytest.param("hf-int8", "int8", marks=slow),
        ("hf-int4", "int4"),
    ],
)
def test_a_converted_checkpoint_gives_the_recorded_logits(name, width, tmp_path):
    recorded = np.load(RELEASE / "logits.npz")
    llm = load(unpack(name, tmp_path))
    ids = recorded["token_ids"]
    np.testing.assert_allclose(llm.logits(ids), recorded[width], rtol=0, atol=2e-4)
    np.testing.assert_allclose(llm.mtp_logits(ids), recorded[f"{width}.mtp"], rtol=0, atol=2e-4)


def tensors_in(folder):
    return {
        name: (tensor.dtype, tensor.shape, tensor.tobytes())
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


@pytest.mark.parametrize("suffix", ["", "-int8", "-int4"])
def test_an_orbax_checkpoint_converts_back_bit_for_bit(suffix, workspace):
    unpack(f"orbax{suffix}", workspace)
    expected = unpack(f"hf{suffix}", workspace) if suffix else workspace / "checkpoint"
    assert run(f"ling_jax convert orbax{suffix} back --to hf").status == 0
    assert tensors_in(workspace / "back") == tensors_in(expected) != {}


def test_every_stored_schedule_is_found():
    store = RELEASE / "schedules.json"
    entries = released("schedules")["schedules"]
    assert {entry["chip"] == "910B3" for entry in entries} == {True, False}
    for entry in entries:
        chip = "910B3" if entry["chip"] == "910B3" else RELEASE / "chip.toml"
        found = ascend.tuned(entry["kernel"], entry["shape"], chip, stores=[store])
        assert json.loads(json.dumps(found)) == entry["schedule"]


def test_tuning_a_model_finds_its_kernels_in_the_store(workspace, capsys):
    line = "ling_jax tune --model tiny --layout a2 --sequences 1 --store schedules.json"
    assert run(line) == (0, "")  # it prints each schedule that it had to search for
    assert "in the store already" in capsys.readouterr().err
    assert (workspace / "schedules.json").read_text() == (RELEASE / "schedules.json").read_text()


def test_program_text_runs_and_survives_a_round_trip():
    arrays = np.load(RELEASE / "program.npz")
    program = ascend.parse((RELEASE / "program.txt").read_text(encoding="utf-8"))
    assert (program.chip.name, program.chip.groups, program.chip.ub_kib) == ("half", 10, 96)
    assert ascend.check(program) == []
    for each in (program, ascend.parse(str(program))):
        [result] = ascend.run(each, arrays["x"], arrays["weight"])
        np.testing.assert_allclose(result, arrays["expected"], rtol=1e-4, atol=1e-6)


def test_an_operator_package_gives_its_verified_results(tmp_path):
    package = unpack("build", tmp_path) / "out" / "package"
    vectors = np.load(package / "vectors.npz")
    imported = runpy.run_path(str(package / "__init__.py"))["normalise"]
    for operator in (imported, ascend.load_operator(package)):
        np.testing.assert_allclose(operator(vectors["input0"]), vectors["expected0"], atol=2e-3)


def test_a_build_resumes_with_its_log_and_its_artefacts(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack("build", tmp_path))
    state = tmp_path / "build" / "out" / "state.json"
    old = json.loads(state.read_text())
    stored = released("json/build")
    assert json_breaks(stored["printed"], run_json(stored["command"])) == []
    new = json.loads(state.read_text())
    assert only_keys_of(old["log"], new["log"][: len(old["log"])]) == old["log"]
    assert new["status"] == "passed" and new["stages"]["verify"]["retries"] == 1
    assert not list(state.parent.glob("*.edited*"))


def read_chip(chip):
    with ascend.emulate(chip):
        return asdict(ascend.current_chip())


def test_a_chip_file_gives_every_figure_that_it_sets():
    old = released("hardware")["chip"]
    assert only_keys_of(old, read_chip(RELEASE / "chip.toml")) == old


def test_a_topology_file_gives_every_figure_that_it_sets(workspace):
    old = released("hardware")["topology"]
    assert only_keys_of(old, asdict(find_topology("topology.toml"))) == old


def test_the_shipped_chips_and_topologies_keep_their_names():
    hardware = released("hardware")
    assert [read_chip(name)["name"] for name in hardware["chips"]] == hardware["chips"]
    assert {x: find_topology(x).devices for x in hardware["devices"]} == hardware["devices"]
