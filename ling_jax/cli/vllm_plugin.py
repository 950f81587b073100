"""Defines the vllm-plugin command."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ascend_xla_backend.chip import find_chip
from ling_jax.cli.planning import MODEL_HELP
from ling_jax.errors import LingError
from ling_jax.planner.inputs import find_deployment
from sharding import Layout

RECIPE_TP = 8


def vllm_plugin(
    out: Annotated[Path, typer.Option(help="A new folder.")],
    model: Annotated[str | None, typer.Option(help=f"{MODEL_HELP} By default, flash.")] = None,
    tp: Annotated[
        int | None, typer.Option(min=1, help=f"vLLM's tensor parallelism. By default, {RECIPE_TP}.")
    ] = None,
    heads: Annotated[
        int | None, typer.Option(help="KDA heads on each rank, in place of --model and --tp.")
    ] = None,
    head_dim: Annotated[
        int | None, typer.Option(help="A head's width. By default the model's, or 128.")
    ] = None,
    lower_bound: Annotated[
        float | None, typer.Option(help="The least log decay. By default the model's, or -5.")
    ] = None,
    chip: Annotated[str, typer.Option(help="A name or a .toml file.")] = "910B3",
) -> None:
    """Export KDA as a plug-in for vllm-ascend, in a folder that pip installs."""
    from ling_jax.plug_in.folder import write_plug_in  # which loads the Ascend compiler
    from ling_jax.plug_in.kernels import KdaShape, schedule_for

    target = find_chip(chip)
    if heads is None:
        config = find_deployment(model or "flash", Layout()).config
        shape = KdaShape.of(config, tp or RECIPE_TP)
    elif model is None and tp is None:
        shape = KdaShape(heads)
    else:
        raise LingError("--heads counts one rank's heads. Give either that, or --model and --tp.")
    if head_dim is not None:
        shape = replace(shape, head_dim=head_dim)
    if lower_bound is not None:
        shape = replace(shape, lower_bound=lower_bound)
    write_plug_in(out, shape, target)
    if not schedule_for(shape, target).covers(shape.lower_bound):
        logging.warning("No chunked kernel is exact for this gate, so prefill stays with vLLM's.")
    print(f"Wrote KDA for the {target.name}, with heads={shape.heads}, head_dim={shape.head_dim}.")
    print(f"Where vllm-ascend and CANN are, run: pip install {shlex.quote(str(out.absolute()))}")
