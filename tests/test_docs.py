"""The manual's examples run as they are written."""

import re
import runpy
import shlex
import sys

import pytest

import ascend_xla_backend as ascend
import ling_jax
from ascend_xla_backend.cli import app
from ascend_xla_backend.kernel import compiler  # noqa: F401  (it registers the built-in rules)
from ascend_xla_backend.kernel.frontend import interpreter
from sharding import find_topology
from tests.support import ROOT, demo


def blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


def run_python(page, folder):
    (folder / "page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    return runpy.run_path(str(folder / "page.py"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_commands(page, monkeypatch):
    for command in "".join(blocks(page, "sh")).splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(command)[2:])
        with pytest.raises(SystemExit) as ending:
            app.main()
        assert ending.value.code == 0


def test_profiling_and_tuning(tmp_path, monkeypatch, capsys):
    page = "docs/tuning.md"
    (tmp_path / "scale.py").write_text(blocks(page, "python")[0])
    assert run_python(page, tmp_path)["tuning"].schedule["rows"] > 1
    run_commands(page, monkeypatch)
    assert blocks(page, "text")[0] in capsys.readouterr().out


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    page = "docs/tutorial.md"
    (tmp_path / "layer.py").write_text(blocks(page, "python")[0])
    assert "a race on UB" in str(run_python(page, tmp_path)["race"])
    run_commands(page, monkeypatch)
    printed = re.sub(r"(?m)^ +", "", capsys.readouterr().out)
    for text in (blocks(page, "text")[0], "= matmul %0, %1", "of 184 KiB", "is safe on the 910B3"):
        assert text in printed
    assert "TROWMAX(" in (tmp_path / "softmax_layer" / "kernel.h").read_text()


def test_compiling_a_whole_function(tmp_path, capsys):
    assert run_python("docs/executable.md", tmp_path)["memory"][7].all()
    assert "project" in capsys.readouterr().out


def test_tiling(tmp_path, capsys):
    assert run_python("docs/tile.md", tmp_path)["y"].shape == (100, 64)
    assert blocks("docs/tile.md", "text")[0] in capsys.readouterr().out


def test_profiling_a_whole_step(tmp_path):
    layers = run_python("docs/timing.md", tmp_path)["profile"].by_layer
    assert {"layer_0", "layer_1"} <= {x.name for x in layers}


@pytest.mark.slow
def test_building_an_operator(tmp_path, monkeypatch):
    page = "docs/operators.md"
    (tmp_path / "maths.py").write_text(blocks(page, "python")[0])
    (tmp_path / "request.toml").write_text(blocks(page, "toml")[0])
    run_commands(page, monkeypatch)
    assert "`mul` at maths.py:5" in (tmp_path / "rms_norm/package/report.md").read_text()
    assert (tmp_path / "rms_norm/package/timeline.png").is_file()


def test_the_topology_file(tmp_path):
    (tmp_path / "rack.toml").write_text(blocks("docs/layouts.md", "toml")[0])
    assert find_topology("rack.toml").spans == (4, 8)


@pytest.mark.slow
def test_the_flax_guide(tmp_path):
    found = run_python("docs/modules.md", tmp_path)
    assert found["losses"][-1] < found["losses"][0]
    assert found["y"].shape == (2, 10, 64) and (tmp_path / "trained" / "tokenizer.json").is_file()


def test_the_plug_in_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(interpreter, "_RULES", dict(interpreter._RULES))  # the page adds one
    assert run_python("docs/backend.md", tmp_path)["program"].chip.groups == 10


def test_the_program_text_example():
    program = ascend.parse(blocks("docs/compiler.md", "text")[0])
    assert ascend.check(program) == []
    assert ascend.run(program, [[3.0] * 8] * 4)[0].tolist() == [[6.0] * 8] * 4


@pytest.mark.parametrize(
    ("page", "answer"), [("README.md", "= 85"), ("docs/generating.md", "= 42")]
)
def test_the_generation_examples(page, answer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ling_jax, "LLM", lambda **options: demo())  # already compiled
    run_python(page, tmp_path)
    assert answer in capsys.readouterr().out
