"""Finds a kernel's tuned schedule: the user's own, or one that comes with the package."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import jax

import ascend_xla_backend as ascend
from ling_jax.errors import LingError
from ling_jax.kernels.backend import Backend

SHIPPED = Path(__file__).with_name("schedules.json")
# Sizes that change a schedule's speed but not its legality, each with the least and the greatest
# ratio of the stored size to the wanted one. A matmul's blocks suit only a like matrix, and leave
# cores idle on far fewer tokens. Top-k's suit a like count of keys. Those of KDA and attention suit
# any count of tokens and query heads.
_MATMUL = {"tokens": (0, 2), **dict.fromkeys(("inputs", "outputs", "experts"), (0.5, 2))}
_TOP_K = {"tokens": (0, math.inf), "keys": (0.5, 2)}
_HEADS = dict.fromkeys(("tokens", "heads"), (0, math.inf))

_Schedule = TypeVar("_Schedule")
Key = tuple[str, Mapping[str, Any]]  # a kernel and its shape
_WANTED: ContextVar[list[Key] | None] = ContextVar("wanted", default=None)


@contextmanager
def wanted_schedules() -> Iterator[list[Key]]:
    """Collects the key of every schedule that is looked up by the code traced inside."""
    keys: list[Key] = []
    token = _WANTED.set(keys)
    jax.clear_caches()  # or a kernel that was traced before would not ask again
    try:
        yield keys
    finally:
        _WANTED.reset(token)


def tuned_schedule(
    kind: Callable[..., _Schedule], kernel: str, shape: Mapping[str, Any], backend: Backend
) -> _Schedule | None:
    """Returns the nearest stored schedule for the current chip. Only ascend has any."""
    if backend != "ascend":
        return None
    if (wanted := _WANTED.get()) is not None and (kernel, shape) not in wanted:
        wanted.append((kernel, shape))
    near = _HEADS if "heads" in shape else _TOP_K if "k" in shape else _MATMUL
    values = ascend.tuned(kernel, shape, near=near, stores=[SHIPPED])
    try:
        return None if values is None else kind(**values)
    except (TypeError, LingError) as error:
        raise LingError(
            f"The stored schedule for {kernel}, {values}, is not valid: {error} Tune it again."
        ) from None
