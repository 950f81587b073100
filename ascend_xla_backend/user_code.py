"""Loads a user's function by name, and reports what goes wrong in it."""

import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

from ascend_xla_backend.errors import AscendError, Source, UserCodeError
from ascend_xla_backend.jax_types import Function


def load_function(target: str) -> Function:
    """Loads `file.py:function` or `module:function`. This runs the file, as importing does."""
    where, _, name = target.rpartition(":")
    if not where or not name:
        raise AscendError(f"{target} is not file.py:function, module:function or a program's text.")
    first, *rest = name.split(".")
    if where.endswith(".py") and not Path(where).is_file():
        raise AscendError(f"There is no file {where}.", fix="Check the path.")
    sys.path.insert(0, str(Path(where).parent) if where.endswith(".py") else "")
    names = runpy.run_path(where) if where.endswith(".py") else vars(importlib.import_module(where))
    function = reduce(lambda x, part: getattr(x, part, None), rest, names.get(first))
    if not callable(function):
        raise AscendError(f"{where} has no function `{name}`.", fix="Check the name.")
    return function


@contextmanager
def blaming_the_function(target: str) -> Iterator[None]:
    """Reports an exception from the user's code in one line, at the innermost line of theirs."""
    try:
        yield
    except AscendError:
        raise
    except Exception as error:
        libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parent), "<")
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        source = Source(own[-1].filename, own[-1].lineno or 0) if own else None
        raise UserCodeError(f"{target} raised {type(error).__name__}: {error}", source) from None
