"""Helpers that the Pallas KDA kernels share."""

import jax.numpy as jnp
from jax import Array, lax


def head_column(per_head: Array, head: Array) -> Array:
    """Returns column `head` of [tokens, heads], as float32 [tokens, 1].

    A TPU cannot fetch a block one lane wide, so kernels load every head's beta and pick theirs.
    """
    wanted = lax.broadcasted_iota(jnp.int32, (1, per_head.shape[1]), 1) == head
    return (per_head.astype(jnp.float32) * wanted.astype(jnp.float32)).sum(axis=1, keepdims=True)
