"""Plans a workload under every layout, ranks the layouts under a latency limit, and plots them.

python scripts/sharding_experiments.py --topology a3 --max-token-ms 50 --out sweep --verify
python scripts/sharding_experiments.py --layout tp=4 --rules mlp=none --collectives
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from ling_jax import LingError
from ling_jax.checkpoint.location import find_config
from ling_jax.cli import planning as options
from ling_jax.cli.app import run_command
from ling_jax.cli.display import note
from ling_jax.files import new_folder, write_json
from ling_jax.planner import partitioners, pictures, sweep, trial
from ling_jax.planner.inputs import Workload, check_inputs, find_deployment
from ling_jax.planner.report import JSON_FORMAT, format_bytes, table
from ling_jax.planner.stacks import DEFAULT_STACK, find_stack
from ling_jax.planner.traffic import LatencyLimits
from sharding import Layout, parse_layout

Trials = dict[Layout, trial.Trial]


def _option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text)


def main(
    model: Annotated[str, _option(options.MODEL_HELP)] = "flash",
    topology: Annotated[str, _option(options.TOPOLOGY_HELP)] = "a2",
    devices: Annotated[int | None, _option("How many to use; else all.")] = None,
    layout: Annotated[list[str] | None, _option("Repeatable; else every valid one.")] = None,
    max_token_ms: Annotated[float, _option("The limit on the time per token.")] = 50,
    max_first_token_ms: Annotated[float, _option("The limit on the first token's.")] = math.inf,
    out: Annotated[Path | None, _option("A new folder for the two plots and the JSON.")] = None,
    verify: Annotated[bool, _option("Run each layout on small weights too.")] = False,
    chip: options.ChipOption = None,
    weights: options.WeightsOption = None,
    context: Annotated[int, _option("Tokens in a prompt and its reply.")] = 5632,
    prompt: Annotated[int | None, _option("Tokens in a prompt; else 8/11 of the context.")] = None,
    concurrency: Annotated[list[int] | None, _option("Repeatable; else 8, 32 and 128.")] = None,
    drafts: Annotated[int, _option("MTP's for each step.")] = 0,
    batched_tokens: options.BatchedOption = 4096,
    acceptance: options.AcceptanceOption = Workload.acceptance,
    memory_share: options.ShareOption = Workload.memory_share,
    overlap: options.OverlapOption = False,
    stack: options.StackOption = DEFAULT_STACK,
    as_json: options.JsonOption = False,
    rules: Annotated[
        list[str] | None, _option("Repeatable: a rule for every layout, such as mlp=none.")
    ] = None,
    collectives: Annotated[
        bool, _option("Print both partitioners' collectives, in place of the ranking.")
    ] = False,
) -> None:
    """Rank layouts by modelled throughput under a latency limit."""
    limits = LatencyLimits(max_token_ms, max_first_token_ms)
    settings = _rule_settings(rules or ())
    one_device = parse_layout(",".join(["tp=1", *settings]), topology)
    base = replace(find_deployment(model, one_device, chip, weights), stack=find_stack(stack))
    most = base.layout.topology.devices
    if devices is not None and not 1 <= devices <= most:
        raise LingError(f"--devices is {devices}, but {topology} has {most}. Give 1 to {most}.")
    texts = (",".join([text.strip(" ,"), *settings]) for text in layout or ())
    layouts = list(dict.fromkeys(parse_layout(text, topology) for text in texts))
    layouts = layouts or sweep.all_layouts(base, devices or most)
    if collectives:
        if out or verify:
            raise LingError("--collectives ranks and runs nothing. Leave out --out and --verify.")
        _print_collectives(model, layouts, as_json)
        return
    # The vendor's benchmark has 4,096 tokens in and 1,536 out.
    prompt = -(-context * 8 // 11) if prompt is None else prompt
    shared = batched_tokens, drafts, prompt, acceptance, memory_share, overlap
    workloads = [Workload(context, count, *shared) for count in concurrency or (8, 32, 128)]
    deployments = [replace(base, layout=each) for each in layouts]
    for deployment in deployments:
        for workload in workloads:
            check_inputs(deployment, workload)
    if verify:
        trial.make_devices(layouts)
    if out and not find_spec("matplotlib"):
        raise LingError('The plots need matplotlib. Run: pip install "ling-jax[plot]"')

    with new_folder(out) if out else nullcontext() as folder:
        points: list[sweep.Point] = []
        for number, deployment in enumerate(deployments, 1):
            note(f"Planning {number} of {len(layouts)}: {deployment.layout}")
            points += sweep.plan_points(deployment, workloads, limits)
        ranked = sweep.rank(points)
        trials: Trials = {}
        for result in trial.try_layouts(find_config(model).raw, layouts) if verify else ():
            note(f"Ran {len(trials) + 1} of {len(layouts)}: {result.layout}")
            trials[result.layout] = result
        data = {
            "format": JSON_FORMAT,
            "ranked": [_data(point, trials) for point in ranked],
            "points": [_data(point, trials) for point in points],
        }
        title = f"{base.model} on {topology}: {prompt:,} tokens in, {context - prompt:,} out"
        if folder:
            write_json(folder / "sweep.json", data)
            pictures.plot_throughput(points, ranked, max_token_ms, title, folder / "throughput.png")
            pictures.plot_memory(ranked, title, folder / "memory.png")
    lines = [f"{title}. Every time is modelled, under load.", *_table(ranked, trials)]
    print(json.dumps(data, indent=1) if as_json else "\n".join(lines))
    if failed := [str(x.layout) for x in trials.values() if not x.passed]:
        raise LingError(f"These layouts disagree with one device: {'; '.join(failed)}.")


def _rule_settings(options: Sequence[str]) -> list[str]:
    """Turns `mlp=none,vocab=none` and its like into the settings of a layout string."""
    rules = (rule.strip() for option in options for rule in option.split(","))
    return [f"rules.{rule.removeprefix('rules.')}" for rule in rules if rule]


def _print_collectives(model: str, layouts: Sequence[Layout], as_json: bool) -> None:
    trial.make_devices(layouts)
    config = find_config(model).raw
    data = {}
    for layout in layouts:
        compiled = partitioners.compare_partitioners(config, layout)
        data[str(layout)] = {name: asdict(each) for name, each in compiled.items()}
        if not as_json:
            title = f"{layout}, on two narrow layers of {model}:"
            print(title, *partitioners.side_by_side(compiled), "", sep="\n", flush=True)
    if as_json:
        print(json.dumps({"format": JSON_FORMAT, "layouts": data}, indent=1))


def _data(point: sweep.Point, trials: Trials) -> dict[str, Any]:
    result = trials.get(point.layout)
    return asdict(point) | {
        "layout": str(point.layout),
        "reply_tokens_per_s": point.tokens_per_s,
        "within_limits": point.is_within_limits,
        "verified": result and {"logit_error": result.logit_error, "passed": result.passed},
    }


def _table(ranked: Sequence[sweep.Point], trials: Trials) -> Iterator[str]:
    rows = [["rank", "layout", "concurrency", "memory", "first ms", "ms/token", "tokens/s"]]
    rows[0] += ["against one device"] * bool(trials)
    for place, point in enumerate(ranked, 1):
        verdict, figures = "does not fit", ["-"] * 3
        if load := point.load:
            verdict = str(place) if point.is_within_limits else "too slow"
            times = load.ttft_ms.mean, load.tpot_ms.mean, point.tokens_per_s
            figures = [f"{figure:,.1f}" for figure in times]
        memory = format_bytes(point.memory.total_bytes)
        rows.append([verdict, point.name, str(point.workload.concurrency), memory, *figures])
        if result := trials.get(point.layout):
            rows[-1].append(f"{result.logit_error:.1e} {'pass' if result.passed else 'FAIL'}")
    return table(rows, "<<" + ">" * (len(rows[0]) - 2))


if __name__ == "__main__":
    run_command(main)
