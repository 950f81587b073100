"""The associative operations that a reduction can use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclass(frozen=True)
class Reducer:
    """An operation on two arrays, the same over an array's axes, and its identity in a type."""

    pair: Callable[[Array, Array], Array]
    reduce: Callable[[Array, Sequence[int]], Array]
    identity: Callable[[np.dtype], float]


def _extreme(sign: int, dtype: np.dtype) -> float:
    """Returns a type's greatest value if `sign` is positive, and otherwise its least."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min
    return sign > 0 if dtype == np.bool_ else sign * np.inf


REDUCERS = {
    "sum": Reducer(lax.add, lax.reduce_sum, lambda _: 0),
    "prod": Reducer(lax.mul, lax.reduce_prod, lambda _: 1),
    "max": Reducer(lax.max, lax.reduce_max, partial(_extreme, -1)),
    "min": Reducer(lax.min, lax.reduce_min, partial(_extreme, 1)),
    "and": Reducer(lax.bitwise_and, lax.reduce_and, lambda _: True),
    "or": Reducer(lax.bitwise_or, lax.reduce_or, lambda _: False),
}
