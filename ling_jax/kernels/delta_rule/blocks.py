"""Helpers that the Pallas kernels of linear attention share."""

import jax.numpy as jnp
from jax import Array, lax


def key_head(head: Array, group: int) -> Array:
    """Returns the head of q and k that `group` consecutive heads share."""
    return head if group == 1 else lax.div(head, jnp.int32(group))


def head_column(per_head: Array, head: Array) -> Array:
    """Returns column `head` of [tokens, heads], as float32 [tokens, 1].

    A TPU cannot fetch a block one lane wide, so kernels load every head's beta and pick theirs.
    """
    wanted = lax.broadcasted_iota(jnp.int32, (1, per_head.shape[1]), 1) == head
    return (per_head.astype(jnp.float32) * wanted.astype(jnp.float32)).sum(axis=1, keepdims=True)
