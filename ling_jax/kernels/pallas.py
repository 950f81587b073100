"""Helpers that all the Pallas kernels share."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.source_info_util import register_exclusion
from jax.typing import DTypeLike

import ascend_xla_backend as ascend
from ling_jax.errors import LingError
from ling_jax.kernels.backend import Backend

Ref = Any
_T = TypeVar("_T")

register_exclusion(__file__)  # so that errors and profiles name the line that called `dot`


def run_on(backend: Backend, kernel: Callable[..., _T], *arguments: Any) -> _T:
    """Calls `kernel(*arguments, interpret=...)` on `pallas` or `ascend`."""
    if backend == "ascend":
        with ascend.on_device():
            return kernel(*arguments, interpret=False)
    mosaic, interpreter = partial(kernel, interpret=False), partial(kernel, interpret=True)
    return lax.platform_dependent(*arguments, tpu=mosaic, default=interpreter)


def dot(a: Array, b: Array, dtype: DTypeLike, contracted: tuple[int, int] = (1, 0)) -> Array:
    """Computes a matmul with operands of `dtype` and a float32 result."""
    return lax.dot_general(
        a.astype(dtype),
        b.astype(dtype),
        ((contracted[:1], contracted[1:]), ((), ())),
        precision=lax.Precision.HIGHEST if dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )


def check_positive(schedule: Any) -> None:
    for name, value in vars(schedule).items():
        if not isinstance(value, int) or value < 1:
            raise LingError(
                f"{type(schedule).__name__}'s {name} is {value!r}; use a whole number from 1."
            )
