"""Finds a kernel's tuned schedule: the user's own, or one that comes with the package."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import ascend_xla_backend as ascend
from ling_jax.errors import LingError
from ling_jax.kernels.backend import Backend

SHIPPED = Path(__file__).with_name("schedules.json")
NEAR = ("tokens", "heads")  # sizes that change a schedule's speed, but not its legality

_Schedule = TypeVar("_Schedule")


def tuned_schedule(
    kind: Callable[..., _Schedule], kernel: str, shape: Mapping[str, Any], backend: Backend
) -> _Schedule | None:
    """For the current chip. Only the ascend backend has any."""
    if backend != "ascend":
        return None
    values = ascend.tuned(kernel, shape, near=NEAR, stores=[SHIPPED])
    try:
        return None if values is None else kind(**values)
    except (TypeError, LingError) as error:
        raise LingError(
            f"The stored schedule for {kernel}, {values}, is not valid: {error} Tune it again."
        ) from None
