import io
import sys
from contextlib import redirect_stdout

import pytest

from ling_jax.cli.app import run_command


def command(function, *arguments):
    """Returns what a command prints, or else its error."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.setattr(sys, "argv", [function.__name__, *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            run_command(function)
    return ending.value.code or printed.getvalue()
