"""Finds a kernel's tuned schedule: the user's own, or one that comes with the package."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import jax

import ascend_xla_backend as ascend
from ling_jax.errors import LingError
from ling_jax.kernels.backend import Backend

SHIPPED = Path(__file__).with_name("schedules.json")
# Sizes that change a schedule's speed but not its legality, each with the least and the greatest
# ratio of the stored size to the wanted one. Every other size must match.
Tolerances = Mapping[str, tuple[float, float]]
ANY_SIZE = (0, math.inf)
LIKE_SIZE = (0.5, 2)
ANY_TOKENS_AND_HEADS: Tolerances = {"tokens": ANY_SIZE, "heads": ANY_SIZE}


class Tunable(Protocol):
    """A kernel's schedule. It says how far from its tuned shape it may be used."""

    TOLERANCES: ClassVar[Tolerances]


_Schedule = TypeVar("_Schedule", bound=Tunable)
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
    kind: type[_Schedule], kernel: str, shape: Mapping[str, Any], backend: Backend
) -> _Schedule | None:
    """Returns the nearest stored schedule for the current chip. Only ascend has any."""
    if backend != "ascend":
        return None
    if (wanted := _WANTED.get()) is not None and (kernel, shape) not in wanted:
        wanted.append((kernel, shape))
    return _stored(kind, kernel, shape, [SHIPPED])


def users_schedule(
    kind: type[_Schedule], kernel: str, shape: Mapping[str, Any]
) -> _Schedule | None:
    """Returns the nearest schedule in the user's own store, for a kernel that needs no tuning."""
    return _stored(kind, kernel, shape, [])


def _stored(
    kind: type[_Schedule], kernel: str, shape: Mapping[str, Any], stores: list[Path]
) -> _Schedule | None:
    values = ascend.tuned(kernel, shape, near=kind.TOLERANCES, stores=stores)
    try:
        return None if values is None else kind(**values)
    except (TypeError, LingError) as error:
        raise LingError(
            f"The stored schedule for {kernel}, {values}, is not valid: {error} Tune it again."
        ) from None
