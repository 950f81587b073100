"""Defines the search command."""

import math
from dataclasses import replace
from itertools import product
from typing import Annotated

import typer

from ascend_xla_backend.plotting import check_picture
from ling_jax.cli import planning as shared
from ling_jax.cli.display import note
from ling_jax.cli.planning import deployment_option, show, traffic_option, workload_option
from ling_jax.errors import LingError
from ling_jax.planner.inputs import Deployment, Workload, check_inputs, find_deployment
from ling_jax.planner.stacks import DEFAULT_STACK
from ling_jax.planner.traffic import ATTAINMENT, LatencyLimits
from ling_jax.sampling import whole_number_up_to
from sharding import Layout

# The vendor's benchmark.
DEFAULT_PROMPT = 4096
DEFAULT_OUTPUT = 1536
DEFAULT_BUDGETS = (2048, 8192)
MAX_FINALISTS = 1000


def search(
    preset: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
    model: Annotated[
        str | None, deployment_option(f"{shared.MODEL_HELP} By default, flash.")
    ] = None,
    topology: Annotated[
        list[str] | None,
        deployment_option(
            f"Repeatable: the machines on offer. {shared.TOPOLOGY_HELP} By default, a2."
        ),
    ] = None,
    chip: shared.ChipOption = None,
    weights: Annotated[
        list[str] | None,
        deployment_option("Repeatable. By default the config's, and w8a8 if that is bfloat16."),
    ] = None,
    rope_scaling: shared.RopeOption = None,
    stack: shared.StackOption = DEFAULT_STACK,
    hccl_test: shared.HcclOption = None,
    prompt: Annotated[int | None, traffic_option("Tokens in a prompt. By default, 4,096.")] = None,
    output: Annotated[int | None, traffic_option("Tokens in a reply. By default, 1,536.")] = None,
    concurrency: Annotated[int, traffic_option("Clients in a closed loop.")] = Workload.concurrency,
    request_rate: shared.RateOption = None,
    trace: shared.TraceOption = None,
    requests: shared.RequestsOption = None,
    shared_prefix: shared.PrefixOption = 0,
    max_token_ms: shared.TokenLimitOption = math.inf,
    max_first_token_ms: shared.FirstTokenLimitOption = math.inf,
    attainment: Annotated[
        float, traffic_option("The share of requests that must be within the limits.")
    ] = ATTAINMENT,
    batched_tokens: Annotated[
        list[int] | None, workload_option("Repeatable. By default, 2,048 and 8,192.")
    ] = None,
    drafts: Annotated[
        list[int] | None, workload_option("Repeatable. By default 0, and 1 with an MTP layer.")
    ] = None,
    acceptance: shared.AcceptanceOption = Workload.acceptance,
    routing_skew: shared.SkewOption = Workload.routing_skew,
    memory_share: shared.ShareOption = Workload.memory_share,
    finalists: Annotated[
        int | None,
        workload_option(
            "The most candidates to time. By default up to 3, until the answer is known."
        ),
    ] = None,
    picture: shared.PictureOption = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Find the fewest Ascend cards, and the layout, that serve some traffic within its limits."""
    # These load the Ascend compiler.
    from ling_jax.planner.search.report import findings_data, format_findings, plot_frontier
    from ling_jax.planner.search.search import run_search
    from ling_jax.planner.search.sizing import Goal

    limits = LatencyLimits(max_token_ms, max_first_token_ms)
    if finalists is not None:
        whole_number_up_to("finalists", finalists, MAX_FINALISTS)
    if not 0 < attainment <= 1:
        raise LingError(f"The attainment is {attainment}. Give more than 0, up to 1.")
    if picture:
        check_picture(picture, overwrite=False)
    name = shared.one_model(preset, model)
    bases: list[Deployment] = []
    for machines in dict.fromkeys(topology or ["a2"]):
        one_device = Layout(topology=machines)
        serving = shared.read_stack(stack, hccl_test, one_device.topology)
        formats = _in_each_format(name, one_device, chip, weights, rope_scaling)
        bases += (replace(deployment, stack=serving) for deployment in formats)
    config = bases[0].config

    if not trace:
        prompt = DEFAULT_PROMPT if prompt is None else prompt
        output = DEFAULT_OUTPUT if output is None else output
    given = prompt, output, concurrency, request_rate, trace, requests, shared_prefix
    traffic = shared.TrafficOptions(*given).traffic(config.context_length)
    traffic.check_fits(config.context_length)
    common = Workload(
        context=traffic.context,
        concurrency=1,
        prompt=traffic.typical_prompt,
        acceptance=acceptance,
        memory_share=memory_share,
        routing_skew=routing_skew,
    )
    can_draft = config.num_nextn_predict_layers and traffic.mean_output > 1
    settings = product(batched_tokens or DEFAULT_BUDGETS, drafts or ([0, 1] if can_draft else [0]))
    workloads = [replace(common, batched_tokens=x, drafts=n) for x, n in dict.fromkeys(settings)]
    for workload in workloads:
        check_inputs(bases[0], workload)

    findings = run_search(bases, workloads, Goal(traffic, limits, attainment), finalists, note)
    title = f"{bases[0].model} under {bases[0].stack.name}: {traffic}"
    if picture:
        plot_frontier(findings, title, picture)
    serving = bases[0].stack
    show(findings_data(findings, serving) if as_json else format_findings(findings, serving, title))


def _in_each_format(
    model: str, layout: Layout, chip: str | None, weights: list[str] | None, rope: str | None
) -> list[Deployment]:
    if weights:
        return list(dict.fromkeys(find_deployment(model, layout, chip, x, rope) for x in weights))
    own = find_deployment(model, layout, chip, None, rope)
    return [own, replace(own, weights="w8a8")] if own.weights == "bfloat16" else [own]
