"""Merges softmaxes that were taken over separate parts of a context."""

import jax
import jax.numpy as jnp
from jax import Array

NO_PEAK = -1e30  # finite, so that a part which has seen no key makes no NaN


def merge(parts: Array, log_sums: Array) -> tuple[Array, Array]:
    """Weighs parts [part, ..., n] by their shares of the whole. `log_sums` is [part, ..., 1]."""
    if len(parts) == 1:
        return parts[0], log_sums[0]
    log_sum = jax.nn.logsumexp(log_sums, axis=0)
    return (parts * jnp.exp(log_sums - log_sum)).sum(0), log_sum
