"""Defines the export command."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ling_jax.cli.display import note
from ling_jax.cli.options import CHECKPOINT_HELP, LAYOUT_HELP, QUANTIZE_HELP, ROPE_HELP, panel
from ling_jax.errors import LingError
from sharding import parse_layout

_model, _check = map(panel, ("Model", "Check"))


def export(
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    model: Annotated[str | None, _model(CHECKPOINT_HELP)] = None,
    layout: Annotated[str | None, _model(f"{LAYOUT_HELP} By default, one rank.")] = None,
    chip: Annotated[
        str | None, _model("The chip to compile for. By default, the layout's.")
    ] = None,
    dtype: Annotated[str, _model("bfloat16 or float32.")] = "bfloat16",
    quantize: Annotated[str | None, _model(QUANTIZE_HELP)] = None,
    max_model_len: Annotated[int | None, _model("The most tokens in a prompt and reply.")] = None,
    rope_scaling: Annotated[str | None, _model(ROPE_HELP)] = None,
    max_num_seqs: Annotated[int, _model("The sequences in a decode step.")] = 1,
    prefill_chunk: Annotated[int, _model("The prompt tokens in a prefill step.")] = 128,
    weights: Annotated[
        bool, _model("Without weights, the model may be flash, tiny or a config.json.")
    ] = True,
    prompt: Annotated[str | None, _check("What the check asks the model.")] = None,
    check_tokens: Annotated[int, _check("The tokens that it generates. 0 leaves it out.")] = 4,
) -> None:
    """Export a model for a card: its steps as a library, its weights, and a C++ program."""
    from ling_jax.exporter.model import Options, export_model, export_steps  # loads the compiler

    # Exiting by an exception lets the unfinished folder be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options = Options(
        parse_layout(layout), chip, rope_scaling, max_model_len, max_num_seqs, prefill_chunk
    )
    if weights:
        transcript = export_model(model, out, options, dtype, quantize, prompt, check_tokens)
        note(f"Exported to {out}. There, `make device` builds it, and runs it on a card.")
        if transcript:
            note(f"Its check continues {_ids(transcript.prompt)} with {_ids(transcript.tokens)}.")
            note("Without a card, `make simulate` runs that on Huawei's CPU simulator.")
        return
    if model is None or prompt is not None or dtype != "bfloat16":
        raise LingError("--no-weights needs --model, and takes no --prompt or --dtype.")
    export_steps(model, out, options, quantize)
    note(f"Exported to {out}, with no weights. There, `make legality` checks its kernels.")


def _ids(token_ids: Sequence[int]) -> str:
    return ",".join(map(str, token_ids))
