"""The ling-jax command, and what all its subcommands share."""

import io
import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from ascend_xla_backend import AscendError
from ling_jax.cli.convert import convert
from ling_jax.cli.generate import generate
from ling_jax.cli.plan import plan
from ling_jax.cli.tune import tune
from ling_jax.errors import LingError
from sharding import ShardingError


def main() -> None:
    app = _new_app(no_args_is_help=True)
    app.callback()(_options)
    for command in (generate, convert, plan, tune):
        app.command()(command)
    _run(app)


def run_command(command: Callable[..., None]) -> None:
    """Runs one subcommand as a program of its own."""
    app = _new_app(no_args_is_help=False)
    app.command()(command)
    _run(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ling-jax {version('ling-jax')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Ling-3.0 models in JAX, with an emulated Huawei Ascend."""


def _new_app(no_args_is_help: bool) -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=no_args_is_help,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _run(app: typer.Typer) -> None:
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except (LingError, AscendError, ShardingError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory. Lower --prefill-chunk or --max-num-seqs.")
