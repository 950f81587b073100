"""Assigns (token, expert) pairs to tiles that each belong to one expert.

There are three ways, which agree on the result. `route` sorts, and suits any device. For a few
tokens `route_all_tokens` is quicker, and on Ascend `route_by_counting` is for many.
"""

from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ling_jax.kernels.experts import ascend_rows
from ling_jax.kernels.rows import enumerate_tiles

COUNTED_TOKENS = 128  # in each block whose running counts one matmul finds


@dataclass(frozen=True)
class Routing:
    """Tiles of `size` rows, and the row of each pair in them."""

    count: Array  # tiles in use
    tile_expert: Array  # [tiles]
    size: int
    places: Array  # [tokens, k] each pair's row among all tiles, or -1 if it chose no expert

    def dispatch(self, x: Array) -> Array:
        """Maps x [tokens, n] to [tiles, size, n], or to one tile that serves for all of them."""
        return x[None]

    def combine(self, outputs: Array, weights: Array) -> Array:
        """Combines the tiles' outputs [tiles, size, embed] into each token's weighted sum."""
        weighted = outputs.reshape(-1, outputs.shape[2])[self.places] * weights[..., None]
        return jnp.where(self.places[..., None] >= 0, weighted, 0).sum(1)


@dataclass(frozen=True)
class SortedRouting(Routing):
    """A routing that also knows the token in each row."""

    tile_tokens: Array  # [tiles, size]; a tile's spare rows repeat some token

    def dispatch(self, x: Array) -> Array:
        return x[self.tile_tokens]


@dataclass(frozen=True)
class CountedRouting(Routing):
    """A routing whose rows Ascend's own kernels move. A tile's spare rows hold anything."""

    def dispatch(self, x: Array) -> Array:
        tiles = len(self.tile_expert)
        return ascend_rows.dispatch(x, self.places, tiles * self.size).reshape(tiles, self.size, -1)

    def combine(self, outputs: Array, weights: Array) -> Array:
        return ascend_rows.combine(outputs.reshape(-1, outputs.shape[2]), self.places, weights)


def route_all_tokens(chosen: Array, experts: int) -> Routing:
    """Gives each chosen expert one tile of all the tokens.

    For a few tokens the spare rows cost nothing, since reading the weights takes the time.
    """
    tokens = len(chosen)
    pairs = lax.optimization_barrier(chosen.reshape(-1))  # fused, each token's k would be a row
    matches = pairs == jnp.arange(experts)[:, None]
    is_used = matches.any(1).astype(jnp.int32)
    count, tile_expert, _ = enumerate_tiles(is_used, min(experts, chosen.size))
    tiles_so_far = jnp.cumsum(is_used, dtype=jnp.int32)
    own_tile = jnp.where(matches, tiles_so_far[:, None], 0).sum(0) - 1
    own_token = np.arange(chosen.size, dtype=np.int32) // chosen.shape[1]
    places = jnp.where(own_tile >= 0, own_tile * tokens + own_token, -1)
    return Routing(
        count, tile_expert, tokens, lax.optimization_barrier(places).reshape(chosen.shape)
    )


def route_by_counting(chosen: Array, experts: int, size: int) -> CountedRouting:
    """Places a pair by the number of earlier tokens that chose its expert: a counting sort."""
    tokens = len(chosen)
    padded = jnp.pad(chosen, ((0, -tokens % COUNTED_TOKENS), (0, 0)), constant_values=experts)
    takes = reduce(jnp.logical_or, (ids[:, None] == jnp.arange(experts) for ids in padded.T))
    blocks = takes.reshape(-1, COUNTED_TOKENS, experts).astype(jnp.int8)
    up_to = jnp.tri(COUNTED_TOKENS, dtype=jnp.int8)
    within = jnp.einsum("ts,bse->bte", up_to, blocks, preferred_element_type=jnp.int32)
    through = jnp.cumsum(within[:, -1].T, axis=1).T  # [block, expert], up to the block's end

    tiles = -(-through[-1] // size)
    count, tile_expert, _ = enumerate_tiles(tiles, _most_tiles(chosen.size, experts, size))
    starts = (jnp.cumsum(tiles) - tiles) * size + through - within[:, -1]
    rows = (within + starts[:, None] - 1).reshape(-1, experts)[:tokens]
    places = jnp.take_along_axis(rows, chosen, axis=1, mode="fill", fill_value=-1)
    return CountedRouting(count, tile_expert, size, places)


def _most_tiles(pairs: int, experts: int, size: int) -> int:
    return min(pairs, (pairs + min(experts, pairs) * (size - 1)) // size)


def route(chosen: Array, experts: int, size: int) -> SortedRouting:
    """Dispatches `chosen` [tokens, k] to tiles. An id equal to `experts` chooses none."""
    flat, pairs = chosen.reshape(-1), chosen.size
    order = jnp.argsort(flat)
    counts = jnp.zeros(experts, jnp.int32).at[flat].add(1, mode="drop")
    starts, tiles = jnp.cumsum(counts) - counts, -(-counts // size)
    count, tile_expert, tile_index = enumerate_tiles(tiles, _most_tiles(pairs, experts, size))
    ranks = (starts[tile_expert] + tile_index * size)[:, None] + jnp.arange(size)
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(pairs, dtype=order.dtype))
    places = ((jnp.cumsum(tiles) - tiles) * size - starts)[flat] + rank
    places = jnp.where(flat < experts, places, -1).reshape(chosen.shape)
    tile_tokens = order[jnp.minimum(ranks, pairs - 1)] // chosen.shape[1]
    return SortedRouting(count, tile_expert, size, places, tile_tokens)
