"""What the subcommands' options share."""

from typing import Any

import typer

QUANTIZE_HELP = "int8 or int4: quantise the float matrices as they are read."
LAYOUT_HELP = "a2, a3, or degrees such as dp=2,tp=4,ep=8 or tp=8,cp=8."
ROPE_HELP = 'Replaces the config\'s, as JSON such as {"rope_type":"yarn","factor":4}.'


def panel(title: str) -> Any:
    """Makes options that --help lists under `title`."""
    return lambda help, *names, **more: typer.Option(
        *names, help=help, rich_help_panel=title, **more
    )
