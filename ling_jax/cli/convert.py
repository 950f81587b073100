"""Defines the convert command."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from ling_jax.checkpoint.convert import convert_checkpoint
from ling_jax.cli.display import note
from ling_jax.cli.options import LAYOUT_HELP, QUANTIZE_HELP
from sharding import parse_layout


def convert(
    source: Annotated[str, typer.Argument(help="A checkpoint's folder or hub id.")],
    out: Annotated[Path, typer.Argument(help="The folder to write, which must not exist.")],
    to: Annotated[str | None, typer.Option(help="orbax or hf. By default, the other one.")] = None,
    layout: Annotated[
        str | None,
        typer.Option(help=f"Cut Orbax's chunks for {LAYOUT_HELP} Any layout can load them."),
    ] = None,
    quantize: Annotated[str | None, typer.Option(help=QUANTIZE_HELP)] = None,
) -> None:
    """Convert a checkpoint from Hugging Face's format to Orbax's, or back."""
    # Exiting by an exception lets the unfinished folder be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    written = convert_checkpoint(source, out, to, parse_layout(layout), quantize)
    note(f"Wrote {out} in {'Orbax' if written == 'orbax' else 'Hugging Face'} format.")
