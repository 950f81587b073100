"""Defines the tune command."""

import sys
from pathlib import Path
from typing import Annotated

import jax
import typer

import ascend_xla_backend as ascend
from ascend_xla_backend.runtime.selection import find_runtime
from ascend_xla_backend.tuning.space import describe
from ascend_xla_backend.tuning.store import is_stored
from ling_jax.cli.options import LAYOUT_HELP
from ling_jax.cli.planning import MODEL_HELP
from ling_jax.errors import LingError
from ling_jax.models.config import MAX_CONTEXT
from ling_jax.planner.inputs import (
    MAX_BATCHED_TOKENS,
    MAX_CONCURRENCY,
    check_layout,
    find_deployment,
)
from ling_jax.tuning.shapes import workloads_of
from ling_jax.tuning.workloads import WORKLOADS
from sharding import parse_layout


def tune(
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "flash",
    layout: Annotated[str, typer.Option(help=LAYOUT_HELP)] = "a2",
    chip: Annotated[
        str | None,
        typer.Option(help="A name or a .toml file. By default, the layout's, or the card's."),
    ] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(help=f"Any of {', '.join(WORKLOADS)}.")
    ] = None,
    sequences: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=MAX_CONCURRENCY, help="Sequences in a decode step. By default, 1 and 32."
        ),
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(
            min=2, max=MAX_BATCHED_TOKENS, help="Tokens in a prefill. By default, 512 and 4096."
        ),
    ] = None,
    context: Annotated[
        int, typer.Option(min=1, max=MAX_CONTEXT, help="The longest context, for sparse attention.")
    ] = 131072,
    store: Annotated[
        Path | None, typer.Option(help="A JSON file. By default, your own store.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Redo what is in the store.")] = False,
    device: Annotated[
        str, typer.Option(help="emulator, whose times are modelled, or npu, to measure on a card.")
    ] = "emulator",
) -> None:
    """Tune the bfloat16 kernels that a model launches on a chip. Run it again to resume."""
    if unknown := set(kernel or ()) - set(WORKLOADS):
        raise LingError(f"There is no kernel {min(unknown)!r}. Choose from {', '.join(WORKLOADS)}.")
    is_measured = device != "emulator"
    if is_measured:
        chip = chip or find_runtime(device).chip_for(None).name
    deployment = find_deployment(model, parse_layout(layout), chip)
    check_layout(deployment)
    if not (sequences or tokens):
        sequences = [1, 32]
        tokens = [512, 4096]
    launched = workloads_of(deployment, sequences or [], tokens or [], context)
    chosen = [workload for workload in launched if workload.kernel in (kernel or WORKLOADS)]
    for number, workload in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] ", end="", file=sys.stderr, flush=True)
        label = f"{workload.kernel} ({describe(workload.shape)})"
        key = workload.kernel, workload.shape, deployment.chip
        if not again and is_stored(*key, store, only_measured=is_measured):
            print(f"{label} is in the store already.", file=sys.stderr)
            continue
        tuning = ascend.tune(
            workload.function,
            *workload.arguments,
            space=workload.space,
            reference=workload.reference,
            target=deployment.chip,
            name=workload.kernel,
            shape=workload.shape,
            store=store,
            device=device,
        )
        print(f"{label}: {str(tuning.trials[0]).strip()}", flush=True)
        jax.clear_caches()
