"""Sparse attention's kernels in plain JAX. They score and sort no further than the context."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse import reference
from ling_jax.kernels.weight import from_storage

SCORED_KEYS, SORTED_KEYS = 512, 8192  # in an iteration of each loop
GATHERED_TOKENS = 4


def index_scores(
    q: Array, weights: Array, keys: Array, rows: Rows, page_table: Array, counts: Array
) -> Array:
    (tokens, _, width), page_keys, size = q.shape, keys.shape[1], rows.stride or len(q)
    pages = min(-(-SCORED_KEYS // page_keys), page_table.shape[1])
    table = jnp.pad(page_table, ((0, 0), (0, -page_table.shape[1] % pages)))
    token_row, block = rows.locate(tokens)[0], pages * page_keys

    def score_row(row: Array, scores: Array) -> Array:
        first = row * (rows.stride or 0)
        own_q, own_weights, owners, wanted = (
            lax.dynamic_slice_in_dim(x, first, size) for x in (q, weights, token_row, counts)
        )

        def score_block(number: Array, scores: Array) -> Array:
            held = from_storage(keys[lax.dynamic_slice_in_dim(table[row], number * pages, pages)])
            score = jax.vmap(reference.index_scores, (0, 0, None))
            new, corner = (
                score(own_q, own_weights, held.reshape(-1, width)),
                (first, number * block),
            )
            old = lax.dynamic_slice(scores, corner, new.shape)
            return lax.dynamic_update_slice(
                scores, jnp.where(owners[:, None] == row, new, old), corner
            )

        blocks = -(-jnp.where(owners == row, wanted, 0).max() // block)
        return lax.fori_loop(0, blocks, score_block, scores)

    return lax.fori_loop(0, rows.count, score_row, jnp.zeros((tokens, table.shape[1] * page_keys)))


def top_k(scores: Array, counts: Array, k: int) -> Array:
    """Puts the best so far ahead of each new block, since lax.top_k gives a tie to the earlier."""
    (tokens, width), size = scores.shape, max(1, min(SORTED_KEYS, scores.shape[1] - k))

    def read(first: Array | int, size: int) -> tuple[Array, Array]:
        start = jnp.minimum(first, width - size)
        x = lax.dynamic_slice_in_dim(scores, start, size, axis=1)
        columns = jnp.broadcast_to(start + jnp.arange(size, dtype=jnp.int32), (tokens, size))
        is_real = (first <= columns) & (columns < counts[:, None]) & ~jnp.isnan(x)
        return jnp.where(is_real, jnp.where(x == 0, 0, x), -jnp.inf), columns  # -0 ties with 0

    def add_block(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        pairs = zip(best, read(k + number * size, size), strict=True)
        values, columns = (jnp.concatenate(pair, axis=1) for pair in pairs)
        values, kept = lax.top_k(values, k)
        return values, jnp.take_along_axis(columns, kept, axis=1)

    return jnp.sort(lax.fori_loop(0, -((k - counts.max()) // size), add_block, read(0, k))[1])


def attend_gathered(
    q: Array, latents: Array, starts: Array, counts: Array, pool: int, rank: int, scale: float
) -> tuple[Array, Array]:
    def attend(token: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        q, starts, count = token
        chosen = from_storage(latents[(starts[:, None] + jnp.arange(pool)).ravel()])
        return reference.attend(q, chosen, count, rank, scale)

    results: tuple[Array, Array] = lax.map(attend, (q, starts, counts), batch_size=GATHERED_TOKENS)
    return results
