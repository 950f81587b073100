"""The plan command, and the sweep."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from ling_jax.cli.app import run_command
from ling_jax.cli.plan import plan
from ling_jax.planner.commands import ling_jax_command, vllm_command
from ling_jax.planner.inputs import Workload, find_deployment
from ling_jax.planner.sweep import all_layouts
from sharding import Layout, parse_layout
from tests.support import ROOT, small_config


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "config.json"
    path.write_text(json.dumps(small_config(num_nextn_predict_layers=1)))
    return path


@pytest.fixture
def run(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["plan", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            run_command(plan)
        return ending.value.code or capsys.readouterr().out

    return command


@pytest.mark.slow
def test_a_plan_reads_as_text_and_as_json(run, config):
    options = config, "--layout", "a3", "--context", 100, "--batched-tokens", 96, "--drafts", 2
    options += "--weights", "fp8"
    text, data = run(*options, "--overlap"), json.loads(run(*options, "--json"))
    for words in (
        "It fits",
        "MTP rollback",
        "all-to-all",
        "no native FP8",
        "unconfirmed",
        "Untried",
    ):
        assert words in text
    speed = data["modelled"]
    assert (data["format"], data["chip"], data["layout"]["name"]) == (1, "910_9382", "a3")
    assert data["launches"].keys() == {"prefill", "decode"}
    assert f"{data['launches']['decode']} in a decode step" in text
    assert speed["tokens_per_step"] == pytest.approx(1 + 0.8 + 0.64)
    assert speed["first_token_ms"] == pytest.approx(sum(speed["prefill"]["parts_ms"].values()))
    assert speed["decode_tokens_per_s"] == pytest.approx(32_000 / speed["time_per_token_ms"])


def test_the_measured_rows_name_what_was_fitted_to_them(run):
    rows = {line.split()[0]: line for line in run("--measured").splitlines()}
    assert "437.3 us" in rows["m058"] and "a2 server efficiency" in rows["m100"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("huge", "There is no folder huge"),
        ("flash --model tiny", "given twice"),
        ("--layout tp=3", "32 attention heads do not divide among 3 ranks"),
        ("--layout tp=16 --topology a3", "the topology a3 has 8"),
        ("--chip H100", "no chip 'H100'"),
        ("--weights int3", "Choose bfloat16, fp8, int4, fp4"),
        ("--context 300000", "at most 262,144, the model's own"),
        ("--context 10 --prompt 11", "at most 10, the context"),
        ("--concurrency 0", "concurrency is 0"),
        ("--batched-tokens 40", "would hold 64 tokens"),
        ("--memory-share nan", "memory share is nan"),
        ("tiny --drafts 1", "has no MTP layer"),
    ],
)
def test_bad_input_is_refused_with_the_reason(run, arguments, message):
    assert message in run(*arguments.split())


@pytest.mark.parametrize("machine", ["a2", "a3"])
def test_only_the_official_recipe_is_not_marked_untried(machine):
    official = find_deployment("flash", parse_layout(machine))
    command = vllm_command(official, Workload())
    assert command.is_official and "Untried" not in command.status
    assert "parallel-size 8 --data-parallel-size 1 --enable-expert-parallel" in command.line
    for deployment, workload, difference in [
        (replace(official, layout=Layout(dp=2, tp=4, ep=4)), Workload(), "layout. vLLM spreads"),
        (replace(official, weights="int4"), Workload(), "weight format"),
        (official, Workload(drafts=3), "drafts"),
    ]:
        status = vllm_command(deployment, workload).status
        assert status.startswith("Untried") and difference in status


def test_a_models_name_stays_one_word_of_a_command():
    deployment = replace(find_deployment("tiny", Layout()), model="my model; $(true)")
    for command in (ling_jax_command, vllm_command):
        assert deployment.model in shlex.split(command(deployment, Workload()).line)


def test_a_sweep_holds_every_degree_and_exchange():
    layouts = all_layouts(find_deployment("flash", Layout(topology="a3")), 8)
    assert len(set(layouts)) == len(layouts) == 4 * (1 + 3 * 2) + 2
    assert parse_layout("a3") in layouts


@pytest.mark.slow
def test_the_experiment_ranks_plots_and_verifies(config, tmp_path):
    options = "--layout a2 --layout dp=2,ep=2 --concurrency 2 --concurrency 4000 --context 4000"
    options += " --prompt 64 --memory-share 0.01 --verify --json"
    command = [sys.executable, "scripts/sharding_experiments.py", "--model", config]
    command += ["--out", tmp_path / "out", *options.split()]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stderr
    data = json.loads(ended.stdout)
    assert [point["memory"]["fits"] for point in data["points"]] == [True, False] * 2
    first, second = data["ranked"]
    assert first["reply_tokens_per_s"] > second["reply_tokens_per_s"] > 0
    assert first["verified"]["passed"] and second["verified"]["passed"]
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"sweep.json", "throughput.png", "memory.png"}
