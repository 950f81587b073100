import json
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.operators.state import STAGES, hashes, open_state
from tests.operators.support import assert_stopped, write_request
from tests.support import ROOT

OVERFLOWING = "y = x * 2", "squares = y * y", "return y * jax.lax.rsqrt(squares.mean(1))[:, None]"


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_a_package_stands_alone_and_an_edit_reruns_only_what_depends_on_it(build):
    write_request("return jax.nn.softmax(x)", more="tolerance = 1e-5")
    outcome = build()
    assert (outcome.status, outcome.state["format"], outcome.unchanged) == ("passed", 1, [])
    for stage in STAGES:
        assert outcome.state["stages"][stage]["artefacts"] == hashes(Path("out", stage)) != {}
    assert "TROWMAX(" in Path("out/package/kernels/f/kernel.h").read_text()
    assert json.loads(Path("out/package/timeline.json").read_text())["traceEvents"]

    shutil.copytree("out/package", "moved")
    vectors, operator = np.load("moved/vectors.npz"), runpy.run_path("moved/__init__.py")["f"]
    powers = np.exp(vectors["input0"].astype(np.float64))
    np.testing.assert_allclose(vectors["expected0"], powers / powers.sum(1)[:, None], rtol=1e-12)
    np.testing.assert_allclose(jax.jit(operator)(vectors["input0"]), vectors["expected0"], 1e-5)
    with pytest.raises(ascend.AscendError, match=r"was built for float32\[2, 4\]"):
        operator(jnp.ones((3, 4)))

    assert build().unchanged == list(STAGES)
    edit("maths.py", "softmax(x)", "softmax(x)  # a comment")
    assert build().unchanged == list(STAGES[:6])
    edit("request.toml", "1e-5", "2e-5")
    assert build().unchanged == ["reference", "design", "construct"]
    edit("request.toml", "2e-5", "2e-5\ntarget_us = 0.01")
    assert build().unchanged == ["reference", "design", "construct", "verify"]
    edit("request.toml", "[-4, 4]", "[-3, 3]")
    assert build().unchanged == ["design", "construct"]
    edit("maths.py", "softmax(x)", "softmax(x * 2)")
    assert build().unchanged == ["specify"]


def test_an_overflow_is_traced_and_repaired_with_a_wider_type(build):
    write_request(*OVERFLOWING, dtype="f16", span=(-300, 300))
    stopped = build("--rounds", "0")
    assert_stopped(stopped, "verify", "accuracy")
    assert stopped.error["line"] == 6 and "Raise --rounds" in stopped.error["fix"]

    outcome = build()
    assert outcome.status == "passed" and outcome.state["stages"]["verify"]["retries"] == 1
    assert (
        "compute `mul` at maths.py:6, and what follows" in Path("out/package/report.md").read_text()
    )
    x = np.array([[300, -300, 300, 300]] * 2, np.float16)
    assert (ascend.load_operator("out/package")(x) == x / 300).all()
    assert build().unchanged == list(STAGES)


def test_a_remedy_that_failed_is_not_tried_again(build):
    write_request("y = x + 2000", "return y - 2000", more="target_us = 0.01", dtype="f16")
    assert build().error["stage"] == "tune"
    remedies = [x for x in build().state["log"] if x["stage"] == "verify" and "heed" in x]
    assert [x["heed"]["wide"] for x in remedies] == [["1"], ["0", "1"]]


KILLED = """
import os, signal
from ascend_xla_backend.cli.app import main
from ascend_xla_backend.operators.stages import tune
from ascend_xla_backend.tuning.journal import Journal

def add(self, *entry, add=Journal.add):
    add(self, *entry)
    if len(self) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

Journal.add, tune.MAX_TRIALS = add, 4
main()
"""


@pytest.mark.slow
def test_a_killed_build_resumes_to_the_same_result(build):
    write_request(*OVERFLOWING, dtype="f16", span=(-300, 300))
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})" + KILLED]
    killed = subprocess.run([*command, "build", "request.toml", "--out", "out"], timeout=170)
    assert killed.returncode == -signal.SIGKILL
    assert json.loads(Path("out/state.json").read_text())["stages"]["tune"]["status"] == "running"
    resumed = build()
    assert resumed.unchanged == list(STAGES[:5]) and not list(Path("out").glob(".*"))
    Path("out").rename("resumed")
    assert build().state == resumed.state
    assert hashes(Path("out")) == hashes(Path("resumed"))


def test_an_artefact_that_was_edited_is_kept_and_made_again(build):
    write_request("return x % 3")
    first = build()
    edit("out/design/design.txt", "reads", "mine")
    assert build().state["stages"]["design"] == first.state["stages"]["design"]
    assert "mine" in Path("out/design.edited1/design.txt").read_text()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "mine", "is not a build"),
        ("state.json", '{"format": 2}', "has format 2"),
        ("state.json", '{"format": 1, "sta', "is not a build's state"),
    ],
)
def test_a_folder_that_is_not_a_build_is_left_alone(build, name, text, message):
    write_request("return x * 2")
    Path("out").mkdir()
    Path("out", name).write_text(text)
    assert message in build().error["message"]
    assert [(x.name, x.read_text()) for x in Path("out").iterdir()] == [(name, text)]


def test_two_builds_cannot_share_a_folder(build):
    write_request("return x * 2")
    with open_state(Path("out")):
        assert "Another build" in build().error["message"]


def test_a_package_and_a_state_of_format_1_open(tmp_path):
    shutil.copytree(ROOT / "tests/data/build.format1", tmp_path / "out")
    with open_state(tmp_path / "out") as state:
        assert state.status == "passed" and state.stages["verify"].retries == 1
    x = np.array([[300, -300, 300, 300]] * 2, np.float16)
    assert (ascend.load_operator(tmp_path / "out/package")(x) == x / 300).all()
