"""`python -m ling_jax.export`, and the program that it writes."""

import subprocess
import sys

import numpy as np
import pytest

from ling_jax import SamplingParams
from ling_jax.cli import app
from tests.backend.test_export import make, needs_headers
from tests.backend.test_export_library import STRICT, export_every_step
from tests.support import demo, read_json, user


@pytest.fixture
def export(monkeypatch, tmp_path):
    """Runs the command in this process, and returns its error, if it has one."""

    def export(*arguments):
        words = ["ling-jax", "export", "--out", tmp_path / "out", *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as ending:
            app.main()
        return ending.value.code

    return export


def run_program(folder, stand_in, *arguments):
    command = [folder / "device.out", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=stand_in.environment, capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--model", "no/such/folder/here"], "no/such/folder/here"),
        (["--layout", "tp=3"], "tp"),
        (["--chip", "950"], "950"),
        (["--max-model-len", "20"], "max_model_len"),
        (["--check-tokens", "-1"], "check_tokens"),
        (["--no-weights"], "--no-weights needs --model"),
        (["--no-weights", "--model", "flash", "--layout", "tp=2,partitioner=auto"], "xla"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(export, tmp_path, arguments, complaint):
    assert complaint in export(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_is_in_use_is_refused(export, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "mine.txt").write_text("kept")
    assert "already exists" in export()
    assert (tmp_path / "out" / "mine.txt").read_text() == "kept"


@needs_headers
@pytest.mark.slow
def test_the_demo_gives_the_emulators_logits_on_huaweis_simulator(export, tmp_path):
    assert export() == 0
    folder = tmp_path / "out"
    result = make(folder, "simulate")
    assert result.returncode == 0 and "PASS" in result.stdout, result.stdout + result.stderr[-3000:]

    assert "msprof op simulator" in make(folder, "cycles", "--dry-run", "ASCEND_HOME_PATH=.").stdout

    # The check can fail.
    logits = np.fromfile(folder / "vectors" / "logits.bin", np.float32)
    logits[-1] += 0.05 * abs(logits).max()
    logits.tofile(folder / "vectors" / "logits.bin")
    result = make(folder, "simulate")
    assert result.returncode != 0 and "FAIL" in result.stdout


def test_the_demos_program_answers_on_eight_ranks(export, tmp_path, stand_in):
    stand_in.configure(soc="Ascend910_9382", cube_cores=24)
    assert export("--layout", "a3", "--prefill-chunk", 16, "--max-num-seqs", 4) == 0
    folder = tmp_path / "out"
    result = make(folder, "device", STRICT, "CXX=g++", environment=stand_in.environment)
    assert result.returncode == 0 and "PASS" in result.stdout, result.stdout + result.stderr[-3000:]
    names = read_json(folder / "model.json")["arrays"]["weights"]
    assert "layers.0.mixer.A_log" in names and not any("mtp" in name for name in names)

    llm = demo()
    question = user("What is 47 + 38?")
    expected = llm.chat(question, SamplingParams(temperature=0)).token_ids
    prompt = ",".join(map(str, llm.encode(question)))
    assert run_program(folder, stand_in, prompt).stdout.split() == list(map(str, expected))
    assert len(run_program(folder, stand_in, "--max-tokens", 2, prompt).stdout.split()) == 2
    assert {(x.live_bytes, x.live_streams) for x in stand_in.child_counters()} == {(0, 0)}

    for arguments, complaint in (
        ([512], "a token id must be from 0 to 511"),
        (["--max-tokens"], "--max-tokens must be"),
        (["--max-tokens", 3], "there is no prompt"),
    ):
        result = run_program(folder, stand_in, *arguments)
        assert result.returncode == 1 and complaint in result.stderr
    stand_in.configure(soc="Ascend910B3", cube_cores=20)
    assert "which has fewer cores" in run_program(folder, stand_in).stderr


def test_a_functions_program_runs_every_kind_of_step_and_names_each_failure(tmp_path, stand_in):
    folder = export_every_step(tmp_path / "out")
    result = make(folder, "device", STRICT, "CXX=g++", environment=stand_in.environment)
    assert result.returncode == 0 and "PASS" in result.stdout, result.stdout + result.stderr[-3000:]

    for inject, complaint in (
        (lambda: stand_in.configure(devices=2), "needs 4 Ascend devices, and the host has 2"),
        (lambda: stand_in.configure(soc="Ascend310P3"), "needs an A2 or an A3"),
        (lambda: stand_in.fail("aclrtMalloc", 207001, after=2), "out of memory"),
        (lambda: stand_in.fail("HcclAllGather", 9), "HcclAllGather gave 9"),
        (lambda: stand_in.fault("fused", 507035), "A kernel faulted"),
        (lambda: stand_in.hang("fused"), "did not finish in time"),
    ):
        stand_in.reset()
        inject()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ASCEND_NPU_TIMEOUT", "3")
            result = run_program(folder, stand_in)
        assert result.returncode == 1 and complaint in result.stderr
