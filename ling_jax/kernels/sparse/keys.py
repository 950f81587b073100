"""Pools the indexer's keys, a block of tokens at a time."""

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.context_parallel import Places
from ling_jax.kernels.rows import Rows, enumerate_tiles


def pool_keys(
    entries: Array, bias: Array, recent: Array, rows: Rows
) -> tuple[Array, Places, Array]:
    """Returns a key for each block that a step completes, their places and the new `recent`.

    `entries` [tokens, 2 width] has each token's key and then its gate. Each channel of a block's
    key is a mean of its tokens', weighed by a softmax of their gates plus `bias` [pool, width].
    A block's tokens from earlier steps are in `recent`, each at its position modulo the ring.
    """
    tokens, pool, (slots, ring, _) = len(entries), len(bias), recent.shape
    first, most = rows.positions // pool, tokens // pool + rows.count
    count, row, number = enumerate_tiles((rows.positions + rows.lengths) // pool - first, most)
    places = Places(row, first[row] + number, jnp.arange(most) < count)
    position = places.position[:, None] * pool + jnp.arange(pool)
    offset = position - rows.positions[row, None]
    members = jnp.where(
        offset[..., None] >= 0,
        entries[rows.starts[row, None] + offset],
        recent[rows.slots[row, None], position % ring],
    )
    keys, gates = jnp.split(members, 2, axis=-1)
    pooled = (jax.nn.softmax(gates + bias, axis=1) * keys).sum(1)

    row, offset, real = rows.locate(tokens)
    slot = jnp.where(real & (offset >= rows.lengths[row] - ring), rows.slots[row], slots)
    recent = recent.at[slot, (rows.positions[row] + offset) % ring].set(entries, mode="drop")
    return pooled, places, recent
