"""Sorts (token, expert) pairs into tiles that each belong to one expert."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.rows import enumerate_tiles


@dataclass(frozen=True)
class Routing:
    count: Array  # tiles in use
    tile_expert: Array  # [tiles]
    tile_tokens: Array  # [tiles, size]; a tile's spare rows repeat some token
    places: Array  # [tokens, k] each pair's row among all tiles, or -1 if it chose no expert

    def combine(self, outputs: Array, weights: Array) -> Array:
        """Combines the tiles' outputs [tiles, size, embed] into each token's weighted sum."""
        weighted = outputs.reshape(-1, outputs.shape[2])[self.places] * weights[..., None]
        return jnp.where(self.places[..., None] >= 0, weighted, 0).sum(1)


def route_all_tokens(chosen: Array, experts: int) -> Routing:
    """Gives each chosen expert one tile of all the tokens, which needs no sorting.

    For a few tokens the spare rows cost nothing, since reading the weights takes the time.
    """
    tokens = len(chosen)
    matches = chosen[..., None] == jnp.arange(experts)
    tiles_so_far = jnp.cumsum(matches.any((0, 1)), dtype=jnp.int32)
    tile = jnp.arange(min(experts, chosen.size))
    tile_expert = jnp.sum(tiles_so_far[:-1] <= tile[:, None], axis=1, dtype=jnp.int32)
    own_tile = jnp.where(matches, tiles_so_far, 0).sum(-1) - 1
    token = jnp.arange(tokens, dtype=jnp.int32)
    return Routing(
        tiles_so_far[-1],
        tile_expert,
        jnp.broadcast_to(token, (len(tile), tokens)),
        jnp.where(own_tile >= 0, own_tile * tokens + token[:, None], -1),
    )


def route(chosen: Array, experts: int, size: int) -> Routing:
    """Dispatches `chosen` [tokens, k] to tiles. An id equal to `experts` chooses none."""
    flat, pairs = chosen.reshape(-1), chosen.size
    order = jnp.argsort(flat)
    counts = jnp.zeros(experts, jnp.int32).at[flat].add(1, mode="drop")
    starts, tiles = jnp.cumsum(counts) - counts, -(-counts // size)
    most = min(pairs, (pairs + min(experts, pairs) * (size - 1)) // size)
    count, tile_expert, tile_index = enumerate_tiles(tiles, most)
    ranks = (starts[tile_expert] + tile_index * size)[:, None] + jnp.arange(size)
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(pairs, dtype=order.dtype))
    places = ((jnp.cumsum(tiles) - tiles) * size - starts)[flat] + rank
    return Routing(
        count,
        tile_expert,
        order[jnp.minimum(ranks, pairs - 1)] // chosen.shape[1],
        jnp.where(flat < experts, places, -1).reshape(chosen.shape),
    )
