"""Assembles the ling-jax command, and turns errors into messages with no traceback."""

import gc
import inspect
import io
import logging
import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Annotated, Any

import typer

from ascend_xla_backend import AscendError
from ling_jax.cli.convert import convert
from ling_jax.cli.coverage import coverage
from ling_jax.cli.export import export
from ling_jax.cli.generate import generate
from ling_jax.cli.plan import plan
from ling_jax.cli.search import search
from ling_jax.cli.serve import serve
from ling_jax.cli.tune import tune
from ling_jax.cli.vllm_arguments import VllmCommand
from ling_jax.cli.vllm_plugin import vllm_plugin
from ling_jax.errors import LingError
from sharding import ShardingError

# These options, in any command that has them, set how much memory it takes.
_SIZE_OPTIONS = ("prefill_chunk", "max_num_seqs", "tokens", "sequences", "shape")


def main() -> None:
    """Runs `ling-jax` with all its subcommands."""
    app = _new_app(no_args_is_help=True)
    app.callback()(_options)
    for command in (generate, serve, convert, export, plan, search, coverage, tune, vllm_plugin):
        _add_command(app, command)
    _run(app)


def run_command(command: Callable[..., None]) -> None:
    """Runs one subcommand as a program of its own."""
    app = _new_app(no_args_is_help=False)
    _add_command(app, command)
    _run(app)


def _add_command(app: typer.Typer, command: Callable[..., None]) -> None:
    app.command(cls=VllmCommand if command is serve else None)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ling-jax {version('ling-jax')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run language models in JAX, on a CPU, an accelerator or an emulated Huawei Ascend."""


def _new_app(no_args_is_help: bool) -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=no_args_is_help,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _run(app: typer.Typer) -> None:
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    gc.set_threshold(50_000)  # compiling makes many objects, and spends a tenth of its time on them
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for command in app.registered_commands:
        command.callback = command.callback and _advising_on_memory(command.callback)
    try:
        app()
    except (LingError, AscendError, ShardingError) as error:
        sys.exit(f"error: {error}")


def _advising_on_memory(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that, if it runs out of memory, it names the options to lower."""
    names = (name for name in _SIZE_OPTIONS if name in inspect.signature(command).parameters)
    options = " or ".join(f"--{name.replace('_', '-')}" for name in names)
    advice = f"Lower {options}." if options else "Close other programs, or use a larger machine."

    @wraps(command)
    def run(*arguments: Any, **keywords: Any) -> None:
        try:
            command(*arguments, **keywords)
        except MemoryError:
            sys.exit(f"error: out of memory. {advice}")

    return run
