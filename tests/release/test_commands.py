"""Every command keeps its options, their defaults and the keys of its JSON."""

import pkgutil
import re
import sys
import tomllib

import pytest

from tests.release.compare import command_breaks, json_breaks, only_keys_of
from tests.release.describe import describe_command
from tests.release.support import ROOT, find_command, released, run, run_json

OPTIONS = released("options")
LING_COMMANDS = ("generate", "serve", "convert", "plan", "tune")
# These are estimates, which may improve. Every other figure in a plan's memory is exact.
ESTIMATES = ("activations", "kernel_workspace", "total_bytes", "max_concurrency", "fits")


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


@pytest.mark.parametrize("line", OPTIONS)
def test_a_command_keeps_its_options(line):
    assert command_breaks(OPTIONS[line], describe_command(find_command(line))) == []
    assert run(f"{line} -h").status == 0


@pytest.mark.parametrize("name", LING_COMMANDS)
def test_a_command_is_also_a_module(name):
    found = describe_command(find_command(f"ling_jax.{name}"))
    assert command_breaks(OPTIONS[f"ling_jax {name}"], found) == []


def test_the_installed_script_has_the_commands_and_a_version(monkeypatch, capsys):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    main = pkgutil.resolve_name(project["scripts"]["ling-jax"])
    for arguments in (["--version"], *([name, "--help"] for name in LING_COMMANDS)):
        monkeypatch.setattr(sys, "argv", ["ling-jax", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        assert ending.value.code == 0
    assert re.match(r"ling-jax \d+\.\d+", capsys.readouterr().out)


@pytest.mark.parametrize(
    "name",
    [
        "generate",
        "self_check",
        "plan_measured",
        slow("sweep"),
        "check",
        "profile",
        "tune",
        "validate",
        "build_error",
    ],
)
def test_a_command_keeps_the_keys_of_its_json(name, workspace):
    old = released(f"json/{name}")
    assert json_breaks(old["printed"], run_json(old["command"], old["status"])) == []


def exact_figures(memory):
    return {
        key: exact_figures(value) if isinstance(value, dict) else value
        for key, value in memory.items()
        if key not in ESTIMATES
    }


@pytest.mark.parametrize("name", ["plan_small", slow("plan_flash")])
def test_a_plan_keeps_its_keys_and_its_exact_byte_counts(name, workspace):
    stored = released(f"json/{name}")
    old = stored["printed"]
    new = run_json(stored["command"])
    assert json_breaks(old, new) == []
    exact = {key: old[key] for key in ("format", "model", "weights", "chip", "workload")}
    exact["layout"] = {key: value for key, value in old["layout"].items() if key != "topology"}
    exact["memory"] = exact_figures(old["memory"])
    assert only_keys_of(exact, new) == exact
