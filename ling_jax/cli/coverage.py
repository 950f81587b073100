"""Defines the coverage command."""

import json
import sys
from typing import Annotated

import typer

from ling_jax.cli.display import write
from ling_jax.cli.options import LAYOUT_HELP
from ling_jax.cli.planning import MODEL_HELP, ChipOption, JsonOption, WeightsOption
from ling_jax.planner.inputs import find_deployment, workload_for
from sharding import parse_layout

CONTEXT = 2048


def coverage(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    layout: Annotated[str | None, typer.Option(help=f"{LAYOUT_HELP} By default, one rank.")] = None,
    chip: ChipOption = None,
    weights: WeightsOption = None,
    context: Annotated[
        int | None, typer.Option(help=f"Tokens in each sequence. By default, up to {CONTEXT:,}.")
    ] = None,
    concurrency: Annotated[int, typer.Option(help="Sequences in the decode step.")] = 8,
    drafts: Annotated[int, typer.Option(help="Speculative tokens in each step.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """List what Ascend cannot compile of a model, which exits with 1, or its slowest kernels."""
    from ling_jax.planner.coverage import model_coverage  # which loads the Ascend compiler

    deployment = find_deployment(model, parse_layout(layout), chip, weights)
    config = deployment.config
    context = min(CONTEXT, config.context_length) if context is None else context
    workload = workload_for(config, context=context, concurrency=concurrency, drafts=drafts)
    reports = model_coverage(deployment, workload)
    data = [report.as_data() for report in reports]
    text = json.dumps(data, indent=1) if as_json else "\n\n".join(map(str, reports))
    write(f"{text}\n", sys.stdout)
    if any(report.gaps for report in reports):
        raise typer.Exit(1)
