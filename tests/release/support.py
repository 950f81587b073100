"""Reads the release's files, and runs commands as a user would.

The tests in this folder pin what release 0.1.0 (commit 79272c8) offers. They use only the public
interface, so moving code never changes them. A failure here means that a user's program breaks.
"""

import io
import json
import runpy
import shlex
import shutil
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import typer

ROOT = Path(__file__).parents[2]
RELEASE = ROOT / "tests" / "data" / "release"


class Ending(NamedTuple):
    status: int | str  # a message stands for status 1
    printed: str


def released(name):
    """Returns the content of a JSON file that the release wrote."""
    return json.loads((RELEASE / f"{name}.json").read_text(encoding="utf-8"))


def unpack(name, folder):
    """Unpacks one of the release's archives into a new folder inside `folder`."""
    shutil.unpack_archive(RELEASE / f"{name}.zip", folder / name)
    return folder / name


def _start(line):
    program, *arguments = shlex.split(line)
    with patch.object(sys, "argv", [program, *arguments]):
        if program.endswith(".py"):
            runpy.run_path(str(ROOT / program), run_name="__main__")
        else:
            runpy.run_module(program, run_name="__main__")


def run(line):
    """Runs a command in this process. The line starts with a module's name or a script's path."""
    printed = io.StringIO()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with redirect_stdout(printed):
            _start(line)
    except SystemExit as ending:
        return Ending(ending.code or 0, printed.getvalue())
    finally:
        signal.signal(signal.SIGTERM, handler)  # `convert` sets its own
    return Ending(0, printed.getvalue())


def run_json(line, status=0):
    """Runs a command with --json, and returns what it printed."""
    ending = run(f"{line} --json")
    assert ending.status == status, ending
    return json.loads(ending.printed)


def find_command(line):
    """Returns the parser behind a command such as `ling_jax plan`, without running the command."""
    program, *names = line.split()
    with patch.object(typer.Typer, "__call__", autospec=True) as call:
        _start(program)
    command = typer.main.get_command(call.call_args.args[0])
    for name in names:
        command = command.commands[name]
    return command
