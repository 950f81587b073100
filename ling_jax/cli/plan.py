"""Defines the plan command."""

import json
import sys
from dataclasses import asdict, replace
from typing import Annotated

import typer

from ling_jax.cli.display import write
from ling_jax.cli.options import LAYOUT_HELP, ROPE_HELP, panel
from ling_jax.errors import LingError
from ling_jax.planner.inputs import Workload, find_deployment, workload_for
from ling_jax.planner.measured import compare_collectives, format_comparisons
from ling_jax.planner.plan import make_plan
from ling_jax.planner.report import format_plan, plan_data
from ling_jax.planner.servers import default_layout
from sharding import Layout, find_topology, parse_layout

_deployment, _workload, _output = map(panel, ("Deployment", "Workload", "Output"))
MODEL_HELP = "flash, tiny, a config.json, a checkpoint's folder or a hub id."

# Shared with scripts/sharding_experiments.py.
ChipOption = Annotated[
    str | None, _deployment("A name or a .toml file. By default, the topology's.")
]
WeightsOption = Annotated[
    str | None, _deployment("bfloat16, fp8, int4, fp4 or w8a8. By default, the config's.")
]
BatchedOption = Annotated[int, _workload("The most tokens in one step of a replica.")]
AcceptanceOption = Annotated[float, _workload("The assumed chance that a draft is accepted.")]
ShareOption = Annotated[float, _workload("The share of a device's memory to use.")]
OverlapOption = Annotated[bool, _workload("Run collectives beside independent work.")]
JsonOption = Annotated[bool, _output("Print JSON.", "--json")]
TOPOLOGY_HELP = "a2, a3, several servers as in a2x4, or a .toml file."


def plan(
    preset: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
    model: Annotated[str | None, _deployment(f"{MODEL_HELP} By default, flash.")] = None,
    layout: Annotated[
        str | None, _deployment(f"{LAYOUT_HELP} By default, the widest tp and ep.")
    ] = None,
    topology: Annotated[
        str | None, _deployment(f"{TOPOLOGY_HELP} By default, the layout's.")
    ] = None,
    chip: ChipOption = None,
    weights: WeightsOption = None,
    rope_scaling: Annotated[str | None, _deployment(ROPE_HELP)] = None,
    context: Annotated[
        int | None, _workload("Tokens in each sequence. By default, up to 131,072.")
    ] = None,
    prompt: Annotated[
        int | None, _workload("Tokens in the prompt. By default, the context.")
    ] = None,
    concurrency: Annotated[int, _workload("Sequences that run together.")] = Workload.concurrency,
    batched_tokens: BatchedOption = Workload.batched_tokens,
    drafts: Annotated[
        int | None, _workload("Speculative tokens in each step. By default, 1 with an MTP layer.")
    ] = None,
    acceptance: AcceptanceOption = Workload.acceptance,
    memory_share: ShareOption = Workload.memory_share,
    overlap: OverlapOption = Workload.overlap,
    as_json: JsonOption = False,
    measured: Annotated[
        bool, _output("Compare modelled collectives with measured ones, and stop.", "--measured")
    ] = False,
) -> None:
    """Plan a deployment on Ascend cards from a config alone: its memory and modelled speed."""
    if measured:
        rows = compare_collectives()
        data = [asdict(row) | {"error": row.error} for row in rows]
        _show(data if as_json else format_comparisons(rows))
        return
    if preset and model:
        raise LingError(f"The model is given twice, as {preset} and {model}. Leave one out.")
    deployment = find_deployment(
        preset or model or "flash", _layout(layout, topology), chip, weights, rope_scaling
    )
    if layout is None:
        deployment = replace(deployment, layout=default_layout(deployment))
    workload = workload_for(
        deployment.config,
        context=context,
        prompt=prompt,
        concurrency=concurrency,
        batched_tokens=batched_tokens,
        drafts=drafts,
        acceptance=acceptance,
        memory_share=memory_share,
        overlap=overlap,
    )
    planned = make_plan(deployment, workload)
    _show(plan_data(planned) if as_json else format_plan(planned))


def _layout(layout: str | None, topology: str | None) -> Layout:
    """Returns the layout that was given, or else one whose tp and ep span the topology."""
    if layout is not None:
        return parse_layout(layout, topology)
    machines = find_topology(topology or "a2")
    return Layout(tp=machines.devices, ep=machines.devices, topology=machines)


def _show(result: object) -> None:
    text = result if isinstance(result, str) else json.dumps(result, indent=1)
    write(f"{text}\n", sys.stdout)
