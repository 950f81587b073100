"""What the tuner is given for a kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ling_jax.kernels.rows import Rows


@dataclass(frozen=True)
class Workload:
    """`function(*arguments, **schedule)`. The model looks for its schedule by kernel and shape."""

    kernel: str
    shape: Mapping[str, Any]
    function: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]
    space: Mapping[str, tuple[Any, ...]]


def against_xla(run: Callable[..., Any], kind: Callable[..., Any]) -> tuple[Any, Any]:
    """A function and its reference, from `run(backend, schedule, *arguments)`."""
    return lambda *x, **schedule: run("ascend", kind(**schedule), *x), partial(run, "xla", None)


def equal_rows(count: int, length: int, position: int) -> Rows:
    index: Any = np.arange(count, dtype=np.int32)
    lengths, positions = (np.full_like(index, n) for n in (length, position))
    return Rows(index * length, lengths, positions, index, stride=1 if length == 1 else None)
