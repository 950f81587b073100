"""Defines what the tuner is given for one kernel at one shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ling_jax.kernels.rows import Rows


@dataclass(frozen=True)
class Workload:
    """A kernel at one shape, with the schedules to try.

    Attributes:
        kernel, shape: The key under which a model looks up the tuned schedule.
        function: Runs the kernel, as `function(*arguments, **schedule)`.
        reference: Computes the expected result, as `reference(*arguments)`.
        space: The values to try for each field of the schedule.
    """

    kernel: str
    shape: Mapping[str, Any]
    function: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]
    space: Mapping[str, tuple[Any, ...]]


def against_xla(run: Callable[..., Any], kind: Callable[..., Any]) -> tuple[Any, Any]:
    """Returns `run(backend, schedule, *arguments)` on ascend, and on xla as its reference.

    `kind` is the class of the schedule.
    """

    def function(*arguments: Any, **schedule: Any) -> Any:
        return run("ascend", kind(**schedule), *arguments)

    return function, partial(run, "xla", None)


def equal_rows(count: int, length: int, position: int) -> Rows:
    """Returns a ragged batch of `count` sequences that each add `length` tokens at `position`."""
    index: Any = np.arange(count, dtype=np.int32)
    lengths = np.full_like(index, length)
    positions = np.full_like(index, position)
    return Rows(index * length, lengths, positions, index, stride=1 if length == 1 else None)
