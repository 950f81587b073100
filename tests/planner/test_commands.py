"""The plan command, and the sweep."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from ling_jax.cli.plan import plan
from ling_jax.planner.commands import launch_commands, ling_jax_command, vllm_command
from ling_jax.planner.inputs import Workload, find_deployment
from ling_jax.planner.sweep import all_layouts
from sharding import Layout, parse_layout
from tests.planner.support import command
from tests.support import DATA, ROOT, small_config


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "config.json"
    path.write_text(json.dumps(small_config(num_nextn_predict_layers=1)))
    return path


run = partial(command, plan)


@pytest.mark.slow
def test_a_plan_reads_as_text_and_as_json(config):
    options = config, "--layout", "a3", "--context", 100, "--batched-tokens", 6, "--drafts", 2
    options += "--weights", "fp8", "--concurrency", 1, "--overlap"
    text, data = run(*options), json.loads(run(*options, "--json"))
    for words in (
        "It fits",
        "MTP rollback",
        "all-to-all",
        "no native FP8",
        "unconfirmed",
        "Untried",
        "8 dies on 4 cards, half of a server",
        "Under load: 1 client in a closed loop, 50 tokens in and 50 out",
        "expect an error of",
    ):
        assert words in text
    speed = data["modelled"]
    assert (data["format"], data["chip"], data["layout"]["name"]) == (1, "910_9382", "a3")
    assert data["launches"].keys() == {"prefill", "decode"}
    assert f"{data['launches']['decode']} in a decode step" in text
    assert speed["tokens_per_step"] == pytest.approx(1 + 0.8 + 0.64)
    assert speed["first_token_ms"] == pytest.approx(sum(speed["prefill"]["parts_ms"].values()))
    assert speed["decode_tokens_per_s"] == pytest.approx(1000 / speed["time_per_token_ms"])
    load = data["load"]
    assert load["ttft_ms"].keys() == load["tpot_ms"].keys() == {"mean", "p50", "p90", "p99"}
    reply_ms = load["ttft_ms"]["mean"] + 49 * load["tpot_ms"]["mean"]
    assert load["output_tokens_per_s"] == pytest.approx(50_000 / reply_ms)
    quickest, slowest = data["collectives"]["startup"]["time_per_token_ms"]
    assert quickest < speed["time_per_token_ms"] < slowest


@pytest.mark.slow
def test_a_pipeline_shares_out_the_memory_and_waits_in_bubbles(config, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("prompt,output\n" + "32,9\n" * 4)
    options = config, "--trace", trace, "--concurrency", 1, "--batched-tokens", 32, "--drafts", 0
    options += "--stack", "ling-jax", "--json"
    whole, staged = (json.loads(run(*options, "--layout", x)) for x in ("tp=1", "pp=2"))
    assert whole["workload"]["context"] == 41 and whole["load"]["requests"] == 4
    weights = [x["memory"]["rank_bytes"]["weights"] for x in (whole, staged)]
    assert weights[0] / 2 <= weights[1] < weights[0]
    assert (whole["load"]["bubble_share"], staged["load"]["bubble_share"]) == pytest.approx(
        (0, 0.5)
    )
    [transfer] = staged["modelled"]["decode_step"]["collectives"]
    assert transfer["padded_bytes"] == 4 * json.loads(config.read_text())["hidden_size"]
    slower_ms = staged["load"]["tpot_ms"]["mean"] - whole["load"]["tpot_ms"]["mean"]
    assert slower_ms == pytest.approx(transfer["time_us"] / 1000, rel=0.01)
    assert "--pipeline-parallel-size 2" in staged["commands"]["vllm_ascend"]["line"]


def test_the_measured_rows_stand_beside_their_plans_and_are_drawn(tmp_path):
    lines = run("--measured", "--picture", tmp_path / "errors.svg").splitlines()
    rows = {line.split()[0]: line for line in lines if line}
    assert "437.3 us" in rows["m058"] and "a3 deepep" in rows["m094"] and "47.8 ms" in rows["s052"]
    assert "Whole runs" in (tmp_path / "errors.svg").read_text()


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
        ("--stack sglang", "Choose ling-jax, vendor-eager, vendor-graph"),
        ("--output 0", "output is 0"),
        ("--request-rate 0", "request rate is 0"),
        ("--prompt 90 --output 20 --context 100", "has 110 tokens with its reply"),
        ("--prompt 10 --shared-prefix 11", "at most 10, the prompt"),
        ("--trace t.csv --prompt 10", "Leave out --prompt"),
        ("--routing-skew -1", "routing skew is -1"),
        ("--max-token-ms 0", "must be above 0"),
        ("tiny --layout pp=2,stages=1+2", "the model has"),
    ],
)
def test_bad_input_is_refused_with_the_reason(arguments, message):
    assert message in run(*arguments.split())


@pytest.mark.parametrize("machine", ["a2", "a3"])
def test_only_the_official_recipe_is_not_marked_untried(machine):
    official = find_deployment("flash", parse_layout(machine))
    command = vllm_command(official, Workload())
    assert command.is_official and "Untried" not in command.status
    assert "parallel-size 8 --data-parallel-size 1 --enable-expert-parallel" in command.line
    assert command.line.startswith("VLLM_VERSION=0.20.2 VLLM_USE_V1=1 HCCL_BUFFSIZE=400 vllm serve")
    assert "--mamba_cache_dtype float32" in command.line and "--chat-template" in command.line
    assert launch_commands(official, Workload(), shares_prefixes=False).for_agents == (
        "--enable-auto-tool-choice --tool-call-parser ling3 --reasoning-parser ling3"
    )
    for deployment, workload, difference in [
        (replace(official, layout=Layout(dp=2, tp=4, ep=4)), Workload(), "layout. vLLM spreads"),
        (replace(official, weights="int4"), Workload(), "weight format"),
        (official, Workload(drafts=3), "drafts"),
    ]:
        status = vllm_command(deployment, workload).status
        assert status.startswith("Untried") and difference in status


def test_a_models_name_stays_one_word_of_a_command():
    deployment = replace(find_deployment("tiny", Layout()), model="my model; $(true)")
    for write in (ling_jax_command, vllm_command):
        assert deployment.model in shlex.split(write(deployment, Workload()).line)


def test_a_sweep_holds_every_degree_and_exchange():
    layouts = all_layouts(find_deployment("flash", Layout(topology="a3")), 8)
    assert len(set(layouts)) == len(layouts) == 4 * (1 + 3 * 2) + 2
    assert parse_layout("a3") in layouts


@pytest.mark.slow
def test_the_experiment_ranks_plots_and_verifies(config, tmp_path):
    options = "--layout a2 --layout dp=2,ep=2 --concurrency 1 --concurrency 4000 --context 4000"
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


def test_the_commands_have_the_planned_caches_and_weights():
    deployment = find_deployment(str(DATA / "qwen3"), parse_layout(None), weights="w8a8")
    commands = launch_commands(deployment, Workload(drafts=0), False, cache_bytes=2**30)
    assert "--cache-bytes 1024MiB" in commands.ling_jax_serve.line
    for each in (commands.ling_jax, commands.ling_jax_serve, commands.vllm_ascend):
        assert "./qwen3-w8a8" in each.line and "--quantize w8a8" in each.status
