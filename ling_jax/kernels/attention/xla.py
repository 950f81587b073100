"""Paged attention in tiles with an online softmax. Its memory does not grow with the context."""

import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from ling_jax.kernels.attention.pages import as_slice, count_kv_heads
from ling_jax.kernels.attention.softmax import NO_PEAK
from ling_jax.kernels.dense.xla import contract
from ling_jax.kernels.rows import Rows, enumerate_tiles
from ling_jax.kernels.weight import from_storage

QUERY_TILE = 64


def attend(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    value_channels: range,
    scale: float,
    ways: int,
) -> tuple[Array, Array]:
    """Computes causal attention of q [tokens, heads, width] over each row's pages.

    `pages.py` describes `pages` and `value_channels`. Returns the output [tokens, heads, channels]
    and the scores' log-sum-exp [tokens, heads].

    A row's page n begins at position n x `ways` x the page size, since other ranks may hold those
    between. Positions may be negative. A token that sees no key gives zeros, with a log-sum-exp so
    low that it has no weight when ranks merge their results.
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
            queries, first, context, pages, page_table[row], value_channels, scale, ways
        )
        # A tile's overhang is overwritten by the next row's tiles.
        return (
            lax.dynamic_update_slice_in_dim(results[0], output, start, 0),
            lax.dynamic_update_slice_in_dim(results[1], total, start, 0),
        )

    shape = tokens + size, heads
    empty = jnp.zeros((*shape, len(value_channels))), jnp.zeros(shape)
    output, log_sum_exp = lax.fori_loop(0, count, run_tile, empty)
    return output[:tokens], log_sum_exp[:tokens]


def _attend_tile(
    q: Array,
    first: Array,
    context: Array,
    pages: Array,
    table: Array,
    value_channels: range,
    scale: float,
    ways: int,
) -> tuple[Array, Array]:
    """Attends from the queries at positions `first` onwards to one row's first `context` tokens."""
    size, _, width = q.shape
    page_size, kv_heads = pages.shape[1], count_kv_heads(pages)
    span = ways * page_size
    q = rearrange(q, "t (kv group) width -> kv t group width", kv=kv_heads)
    position = first + jnp.arange(size)[:, None, None]

    def add_page(page: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, output = carry
        key_position = page * span + jnp.arange(page_size)
        entries = pages[table[page]].reshape(page_size, kv_heads, -1).swapaxes(0, 1)
        # The page's tail holds stale data, and a zero weight would not hide a NaN.
        entries = from_storage(jnp.where(key_position[:, None] < context, entries, 0))
        keys = entries[..., :width]
        values = entries[..., as_slice(value_channels)]
        scores = contract("ktgw,ksw->ktgs", q, keys, q.dtype) * scale
        scores = jnp.where(key_position <= position, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * shrink + weights.sum(-1, keepdims=True)
        output = output * shrink + contract("ktgs,ksc->ktgc", weights, values, q.dtype)
        return new_peak, total, output

    zeros = jnp.zeros((*q.shape[:3], 1))
    start = zeros + NO_PEAK, zeros, jnp.zeros((*q.shape[:3], len(value_channels)))
    peak, total, output = lax.fori_loop(0, -(-context // span), add_page, start)
    total = jnp.maximum(total, 1)  # the peak's own weight, unless there was no key
    by_token = "kv t group n -> t (kv group) n"
    return rearrange(output / total, by_token), rearrange(peak + jnp.log(total), by_token)[..., 0]
