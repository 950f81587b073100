"""Carries a card's errors through XLA, which passes on only the text of a callback's exception."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import jax

from ascend_xla_backend.errors import DeviceError

_MAX_KEPT = 16
_SERIALS = count()
_RAISED: dict[str, DeviceError] = {}  # by the tag in the text that XLA was given


@contextmanager
def tagging_failures() -> Iterator[None]:
    """Goes round the body of a callback."""
    try:
        yield
    except DeviceError as error:
        tag = f"[ascend card {next(_SERIALS)}]"
        _RAISED[tag] = type(error)(error.problem, fix=error.fix)  # with no frames to hold memory
        if len(_RAISED) > _MAX_KEPT:
            del _RAISED[next(iter(_RAISED))]
        raise RuntimeError(f"{tag} {error}") from None


@contextmanager
def callback_failures_as_errors() -> Iterator[None]:
    """Goes round a JAX computation, and raises the DeviceError of a callback that failed in it."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        for tag, original in list(_RAISED.items()):
            if tag in str(error):
                raise original from None
        raise
