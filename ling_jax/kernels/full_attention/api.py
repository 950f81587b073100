"""Attention with no causal mask and no cache, on any backend."""

from functools import partial

import jax
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dispatch import Implementations
from ling_jax.kernels.full_attention import pallas, xla

_IMPLEMENTATIONS = Implementations(xla=xla.attend, cpu=xla.attend, pallas=pallas.attend)


@partial(jax.jit, static_argnums=(4, 5))  # so that layers share one trace and lowering
def attend_fully(
    q: Array, k: Array, v: Array, length: Array, scale: float, backend: Backend
) -> Array:
    """Computes attention of q [queries, heads, d] over the first `length` [1] keys and values.

    `k` and `v` are [keys, heads, d], and finite past `length` too. The result is float32, in the
    shape of `q`. No implementation holds more than a tile of the scores.
    """
    return _IMPLEMENTATIONS.on(backend)(q, k, v, length, scale)
