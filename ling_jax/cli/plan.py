"""Defines the plan command."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ling_jax.cli import planning as shared
from ling_jax.cli.options import LAYOUT_HELP
from ling_jax.cli.planning import deployment_option, output_option, show, traffic_option
from ling_jax.errors import LingError
from ling_jax.planner.inputs import Deployment, Workload, find_deployment, workload_for
from ling_jax.planner.stacks import DEFAULT_STACK
from ling_jax.planner.traffic import LatencyLimits, Traffic
from sharding import Layout, find_topology, parse_layout


def plan(
    preset: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
    model: Annotated[
        str | None, deployment_option(f"{shared.MODEL_HELP} By default, flash.")
    ] = None,
    layout: Annotated[
        str | None, deployment_option(f"{LAYOUT_HELP} By default, the widest tp and ep.")
    ] = None,
    topology: Annotated[
        str | None, deployment_option(f"{shared.TOPOLOGY_HELP} By default, the layout's.")
    ] = None,
    chip: shared.ChipOption = None,
    weights: shared.WeightsOption = None,
    rope_scaling: shared.RopeOption = None,
    stack: shared.StackOption = DEFAULT_STACK,
    hccl_test: shared.HcclOption = None,
    context: Annotated[
        int | None,
        shared.workload_option(
            "Tokens in each sequence. By default, the longest request, or else up to 131,072."
        ),
    ] = None,
    prompt: Annotated[
        int | None, traffic_option("Tokens in the prompt. By default, it fills the context.")
    ] = None,
    output: Annotated[
        int | None, traffic_option("Tokens in the reply. By default, up to 1,024.")
    ] = None,
    concurrency: shared.ConcurrencyOption = Workload.concurrency,
    request_rate: shared.RateOption = None,
    trace: shared.TraceOption = None,
    requests: shared.RequestsOption = None,
    shared_prefix: shared.PrefixOption = 0,
    max_token_ms: shared.TokenLimitOption = math.inf,
    max_first_token_ms: shared.FirstTokenLimitOption = math.inf,
    batched_tokens: shared.BatchedOption = Workload.batched_tokens,
    drafts: Annotated[
        int | None,
        shared.workload_option("Speculative tokens in each step. By default, 1 with an MTP layer."),
    ] = None,
    acceptance: shared.AcceptanceOption = Workload.acceptance,
    routing_skew: shared.SkewOption = Workload.routing_skew,
    memory_share: shared.ShareOption = Workload.memory_share,
    overlap: shared.OverlapOption = Workload.overlap,
    as_json: shared.JsonOption = False,
    measured: Annotated[
        bool, output_option("Compare the planner with published runs, and stop.", "--measured")
    ] = False,
    picture: Annotated[
        Path | None, output_option("With --measured, a new .png, .svg or .pdf file to draw in.")
    ] = None,
) -> None:
    """Plan a deployment on Ascend cards from a config alone: its memory, and speed under load."""
    # These load the Ascend compiler.
    from ling_jax.planner.plan import make_plan
    from ling_jax.planner.report import format_plan, plan_data
    from ling_jax.planner.servers import default_layout

    if measured:
        return _show_measured(picture, as_json)
    if picture:
        raise LingError("Only --measured has a picture. For a frontier, run ling-jax search.")
    limits = LatencyLimits(max_token_ms, max_first_token_ms)
    name = shared.one_model(preset, model)
    deployment = find_deployment(name, _layout(layout, topology), chip, weights, rope_scaling)
    if layout is None:
        deployment = replace(deployment, layout=default_layout(deployment))
    serving = shared.read_stack(stack, hccl_test, deployment.layout.topology)
    deployment = replace(deployment, stack=serving)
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
        routing_skew=routing_skew,
    )
    given = prompt, output, concurrency, request_rate, trace, requests, shared_prefix
    traffic = shared.TrafficOptions(*given).traffic(workload.context)
    if output or trace:
        workload = _holding(traffic, deployment, workload, context)
    planned = make_plan(deployment, workload, traffic, limits)
    show(plan_data(planned) if as_json else format_plan(planned))


def _layout(layout: str | None, topology: str | None) -> Layout:
    """Returns the layout that was given, or else one whose tp and ep span the topology."""
    if layout is not None:
        return parse_layout(layout, topology)
    machines = find_topology(topology or "a2")
    return Layout(tp=machines.devices, ep=machines.devices, topology=machines)


def _holding(
    traffic: Traffic, deployment: Deployment, workload: Workload, context: int | None
) -> Workload:
    """Returns the workload with the traffic's lengths, in a context that holds them."""
    traffic.check_fits(deployment.config.context_length, context)
    return replace(workload, context=context or traffic.context, prompt=traffic.typical_prompt)


def _show_measured(picture: Path | None, as_json: bool) -> None:
    from ling_jax.planner.measured import compare_all, comparisons_data, format_comparisons
    from ling_jax.planner.pictures import plot_comparisons

    rows = compare_all()
    if picture:
        plot_comparisons(rows, picture)
    show(comparisons_data(rows) if as_json else format_comparisons(rows))
