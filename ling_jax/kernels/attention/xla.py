"""Latent attention in tiles with an online softmax: work follows the context, memory does not."""

import jax.numpy as jnp
from jax import Array, lax

from ling_jax.kernels.attention.softmax import NO_PEAK
from ling_jax.kernels.dense.xla import contract
from ling_jax.kernels.rows import Rows, enumerate_tiles
from ling_jax.kernels.weight import from_storage

QUERY_TILE = 64


def attend(
    q: Array, pages: Array, rows: Rows, page_table: Array, rank: int, scale: float, ways: int
) -> tuple[Array, Array]:
    """Causal attention of q [tokens, heads, width] over each row's pages.

    A cached latent is the key of every head, and its first `rank` channels are the value.
    Returns the output [tokens, heads, rank] and the scores' log-sum-exp [tokens, heads].

    A row's page n begins at position n x `ways` x the page size, since other ranks may hold those
    between. Positions may be negative. A token that sees nothing gives zeros, and no weight.
    """
    tokens, heads, _ = q.shape
    size = min(QUERY_TILE, rows.stride or tokens)
    count, tile_row, tile_index = enumerate_tiles(
        -(-rows.lengths // size), tokens // size + rows.count
    )
    padded = jnp.pad(q.astype(jnp.float32), ((0, size), (0, 0), (0, 0)))

    def run_tile(tile: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        row, offset = tile_row[tile], tile_index[tile] * size
        start, first = rows.starts[row] + offset, rows.positions[row] + offset
        context = rows.positions[row] + jnp.minimum(rows.lengths[row], offset + size)
        queries = lax.dynamic_slice_in_dim(padded, start, size).astype(q.dtype)
        output, total = _attend_tile(
            queries, first, context, pages, page_table[row], rank, scale, ways
        )
        # A tile's overhang is overwritten by the next row's tiles.
        return (
            lax.dynamic_update_slice_in_dim(results[0], output, start, 0),
            lax.dynamic_update_slice_in_dim(results[1], total, start, 0),
        )

    empty = jnp.zeros((tokens + size, heads, rank)), jnp.zeros((tokens + size, heads))
    output, log_sum_exp = lax.fori_loop(0, count, run_tile, empty)
    return output[:tokens], log_sum_exp[:tokens]


def _attend_tile(
    q: Array,
    first: Array,
    context: Array,
    pages: Array,
    table: Array,
    rank: int,
    scale: float,
    ways: int,
) -> tuple[Array, Array]:
    """Queries at positions `first` onwards, over the first `context` latents of one row."""
    size, heads, _ = q.shape
    page_size, span = pages.shape[1], ways * pages.shape[1]
    position = first + jnp.arange(size)[:, None, None]

    def add_page(page: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, output = carry
        key_position = page * span + jnp.arange(page_size)
        # The page's tail is another request's leavings, and a zero weight would not hide a NaN.
        keys = from_storage(jnp.where(key_position[:, None] < context, pages[table[page]], 0))
        scores = contract("thw,sw->ths", q, keys, q.dtype) * scale
        scores = jnp.where(key_position <= position, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * shrink + weights.sum(-1, keepdims=True)
        output = output * shrink + contract("ths,sc->thc", weights, keys[:, :rank], q.dtype)
        return new_peak, total, output

    zeros = jnp.zeros((size, heads, 1))
    start = zeros + NO_PEAK, zeros, jnp.zeros((size, heads, rank))
    peak, total, output = lax.fori_loop(0, -(-context // span), add_page, start)
    total = jnp.maximum(total, 1)  # the peak's own weight, unless there was no key
    return output / total, (peak + jnp.log(total))[..., 0]
