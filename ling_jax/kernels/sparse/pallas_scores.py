"""The indexer's scores, over paged keys.

A tile is one token with all its heads or, in decode, a sequence's token and drafts, which then
share each read of the keys. The grid is (step, tile, half). So the tiles of a prompt read the same
keys at the same time, and a step's halves take the same branch, and can share a cube.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.pallas import Ref, dot
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse.schedule import ScoreSchedule
from ling_jax.kernels.weight import from_storage

LANES = 128


def _kernel(
    row_ref: Ref, used_ref: Ref, table_ref: Ref, q_ref: Ref, weights_ref: Ref, *refs: Ref
) -> None:
    *page_refs, scores_ref = refs
    tokens, heads = scores_ref.shape[0], q_ref.shape[0] // scores_ref.shape[0]

    @pl.when(2 * pl.program_id(0) * len(page_refs) < used_ref[pl.program_id(1)])
    def score() -> None:
        pages = (from_storage(ref[...]) for ref in page_refs)
        products = jnp.concatenate([dot(q_ref[...], x, q_ref.dtype, (1, 1)) for x in pages], axis=1)
        weighed = jnp.maximum(products, 0) * weights_ref[...]
        for token in range(tokens):
            own = weighed[token * heads : (token + 1) * heads]
            scores_ref[token : token + 1] = own.sum(0, keepdims=True)


def index_scores(
    q: Array,
    weights: Array,
    keys: Array,
    rows: Rows,
    page_table: Array,
    counts: Array,
    schedule: ScoreSchedule,
    interpret: bool,
) -> Array:
    (tokens, heads, width), page_keys = q.shape, keys.shape[1]
    size = rows.stride if rows.stride and rows.is_decode else 1
    tiles, unit = tokens // size, -(-LANES // page_keys)
    pages = pl.cdiv(min(schedule.pages, pl.cdiv(page_table.shape[1], 2)), unit) * unit
    used = pl.cdiv(counts.reshape(tiles, size).max(1), page_keys)
    columns = pl.cdiv(page_table.shape[1], 2 * pages) * 2 * pages * page_keys

    def page_index(number: int) -> Callable[..., Any]:
        def index(step: Array, tile: Array, half: Array, row: Ref, used: Ref, table: Ref) -> Any:
            page = lax.min((2 * step + half) * pages + number, lax.max(used[tile] - 1, 0))
            return table[row[tile], page], 0, 0

        return index

    def by_tile(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, size * heads, columns), lambda _, tile, *__: (tile, 0, 0))

    page_specs = [pl.BlockSpec((None, page_keys, width), page_index(n)) for n in range(pages)]
    scores: Array = pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((tiles, size, columns), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(pl.cdiv(used.max(), 2 * pages), tiles, 2),
            in_specs=[by_tile(width), by_tile(1), *page_specs],
            out_specs=pl.BlockSpec(
                (None, size, pages * page_keys),
                lambda step, tile, half, *_: (tile, 0, 2 * step + half),
            ),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3),
        interpret=interpret,
        name="index_scores",
    )(
        rows.locate(tokens)[0][::size],
        used,
        page_table,
        q.reshape(tiles, -1, width),
        weights.reshape(tiles, -1, 1),
        *[keys] * pages,
    )
    return scores.reshape(tokens, columns)
