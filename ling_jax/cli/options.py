"""Holds the help texts and helpers that several subcommands share."""

from collections.abc import Callable

import typer
from typer.models import OptionInfo

QUANTIZE_HELP = "int8, int4 or w8a8: quantise the float matrices as they are read."
CHECKPOINT_HELP = "A checkpoint's folder or hub id. By default, the bundled demo model."
CHIP_HELP = "The chip for the ascend backend. By default, the layout's, or the card's."
DEVICE_HELP = "Where the ascend backend runs: emulator, or npu for Ascend cards."
DRAFTS_HELP = "Speculative tokens in each step, 0 to 3. The model needs an MTP layer."
LAYOUT_HELP = "a2, a3, or degrees such as dp=2,tp=4,ep=8 or pp=2,tp=8,cp=8."
ROPE_HELP = 'Replaces the config\'s RoPE scaling, as in {"rope_type":"yarn","factor":4}.'


def panel(title: str) -> Callable[..., OptionInfo]:
    """Returns a function that makes options, which --help lists under `title`."""
    return lambda help, *names, **more: typer.Option(
        *names, help=help, rich_help_panel=title, **more
    )
