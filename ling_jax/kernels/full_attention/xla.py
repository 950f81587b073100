"""Full attention in tiles, with an online softmax."""

import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from ling_jax.kernels.attention.softmax import NO_PEAK
from ling_jax.kernels.dense.xla import contract
from ling_jax.kernels.full_attention.tiles import by_head

TILE = 256


def attend(q: Array, k: Array, v: Array, length: Array, scale: float) -> Array:
    """Computes what `attend_fully` describes."""
    query_tile, key_tile = min(TILE, len(q)), min(TILE, len(k))
    by_tile = "head (tile t) d -> tile head t d"
    queries = rearrange(by_head(q, query_tile), by_tile, t=query_tile)
    keys, values = (rearrange(by_head(x, key_tile), by_tile, t=key_tile) for x in (k, v))

    def attend_tile(own: Array) -> Array:
        def add_keys(tile: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, output = carry
            scores = contract("htd,hsd->hts", own, keys[tile], q.dtype) * scale
            is_real = tile * key_tile + jnp.arange(key_tile) < length
            scores = jnp.where(is_real, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            shrink = jnp.exp(peak - new_peak)
            total = total * shrink + weights.sum(-1, keepdims=True)
            output = output * shrink + contract("hts,hsd->htd", weights, values[tile], q.dtype)
            return new_peak, total, output

        zeros = jnp.zeros((*own.shape[:2], 1))
        start = zeros + NO_PEAK, zeros, jnp.zeros(own.shape)
        _, total, output = lax.fori_loop(0, -(-length[0] // key_tile), add_keys, start)
        return output / jnp.maximum(total, 1)  # the peak's own weight, unless there was no key

    outputs = lax.map(attend_tile, queries)
    return rearrange(outputs, "tile head t d -> (tile t) head d")[: len(q)]
