"""Sparse attention from end to end: score, choose, and attend to the chosen.

Keys stand for blocks of tokens, which without pooling are single tokens. Under cp a rank scores
its own keys and attends to its own latents, and only its best scores go to the others.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.context_parallel import Context
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse.api import attend_gathered, index_scores, top_k

QUERY_TILE = 128  # the most prompt tokens whose scores are held at once


class Index(NamedTuple):
    """A step's indexer. Token t gives a key the sum over h of weights[t, h] relu(q[t, h] . key)."""

    q: Array  # [tokens, heads, width]
    weights: Array  # [tokens, heads]
    keys: Array  # [pages, blocks in a page, width]
    budget: int  # in tokens


def attend_sparsely(
    q: Array,
    pages: Array,
    index: Index,
    context: Context,
    rank: int,
    scale: float,
    backend: Backend,
) -> tuple[Array, Array]:
    """Returns this rank's part and its log-sum-exp, for q from `context.gather_queries`."""
    rows, tokens = context.query_rows, len(q)
    queries = q, context.gather_tokens(index.q), context.gather_tokens(index.weights)

    def attend_tile(rows: Rows, q: Array, index_q: Array, weights: Array) -> tuple[Array, Array]:
        own = index._replace(q=index_q, weights=weights)
        starts, counts = choose_latents(own, rows, context, pages.shape[1], backend)
        pool = pages.shape[1] // index.keys.shape[1]
        return attend_gathered(q, pages, starts, counts, pool, rank, scale, backend)

    if rows.is_decode or tokens <= QUERY_TILE:
        return attend_tile(rows, *queries)
    firsts = jnp.arange(0, tokens, QUERY_TILE, dtype=jnp.int32)
    output, log_sum = lax.map(
        lambda tile: attend_tile(rows.piece(tile[0], QUERY_TILE), *tile[1:]),
        (firsts, *map(_in_tiles, queries)),
    )
    return lax.collapse(output, 0, 2)[:tokens], lax.collapse(log_sum, 0, 2)[:tokens]


def _in_tiles(x: Array) -> Array:
    padded = jnp.pad(x, [(0, -len(x) % QUERY_TILE)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(-1, QUERY_TILE, *x.shape[1:])


def choose_latents(
    index: Index, rows: Rows, context: Context, page_size: int, backend: Backend
) -> tuple[Array, Array]:
    """Returns where each token's blocks start in this rank's pages, and their count of latents.

    They are the best whole blocks that the token can see, and then the one that is unfinished.
    """
    page_keys, table = index.keys.shape[1], context.page_table
    pool, (row, offset, real) = page_size // page_keys, rows.locate(len(index.q))
    seen = context.count_held(jnp.where(real, rows.positions[row] + offset + 1, 0), page_size)
    whole, unfinished = jnp.divmod(seen, pool)
    k = min(index.budget // pool, table.shape[1] * page_keys)
    scores = index_scores(index.q, index.weights, index.keys, rows, table, whole, backend)
    blocks, counts = top_k(scores, whole, k, backend), jnp.minimum(whole, k)
    if context.layout.cp > 1:
        best, positions = _take(scores, blocks), context.position_of(blocks, page_keys)
        kept, counts = _agree(best, positions, counts, index.budget // pool, context, backend)
        blocks = _take(blocks, kept)
    if pool > 1:
        is_chosen = jnp.arange(k + 1) < counts[:, None]
        blocks = jnp.where(is_chosen, jnp.pad(blocks, ((0, 0), (0, 1))), whole[:, None])
    page, within = jnp.divmod(blocks, page_keys)
    return table[row[:, None], page] * page_size + within * pool, counts * pool + unfinished


def _agree(
    scores: Array, positions: Array, counts: Array, budget: int, context: Context, backend: Backend
) -> tuple[Array, Array]:
    """Returns those of this rank's candidates [tokens, k] that are best overall, and how many."""
    (tokens, k), ranks = scores.shape, context.layout.cp
    is_real = (jnp.arange(k) < counts[:, None]) & ~jnp.isnan(scores)
    own = jnp.where(is_real, jnp.stack([scores, -positions.astype(jnp.float32)]), -jnp.inf)
    scores, earliness = jnp.concatenate(list(context.gather_ranks(own)), axis=-1)
    everyone = jnp.full(tokens, ranks * k, jnp.int32)
    best = partial(top_k, counts=everyone, k=min(budget, ranks * k), backend=backend)
    cut = _take(scores, best(scores)).min(axis=1, keepdims=True)
    # Ties at the cut go to the earliest, as on one rank. Candidates do not arrive in that order.
    kept = best(jnp.where(scores > cut, 1, jnp.where(scores == cut, earliness, -jnp.inf)))
    kept -= context.rank * k
    first = (kept < 0).sum(1, keepdims=True)
    is_own = (kept >= 0) & (kept < counts[:, None])
    return _take(kept, first + jnp.arange(k)), is_own.sum(1, dtype=jnp.int32)


def _take(x: Array, columns: Array) -> Array:
    return jnp.take_along_axis(x, columns, axis=1, mode="clip")
