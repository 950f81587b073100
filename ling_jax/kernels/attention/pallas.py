"""Paged latent attention with an online softmax, for prefill and for decode.

All heads share each cached latent, so a tile's rows are every head of a few tokens of one
sequence; in decode, of one token. A grid step takes one tile over one page.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.pallas import Ref, dot
from ling_jax.kernels.rows import Rows, enumerate_tiles
from ling_jax.kernels.weight import from_storage


def _kernel(
    row_ref: Ref,
    first_ref: Ref,
    context_ref: Ref,
    table_ref: Ref,
    q_ref: Ref,
    page_ref: Ref,
    o_ref: Ref,
    log_sum_ref: Ref,
    peak_ref: Ref,
    total_ref: Ref,
    *,
    heads: int,
    scale: float,
) -> None:
    tile, page = pl.program_id(0), pl.program_id(1)
    (queries, rank), page_size = o_ref.shape, page_ref.shape[0]
    # Counted from this page's first latent: the tile's first token, and the sequence's end.
    first, context = (ref[tile] - page * page_size for ref in (first_ref, context_ref))

    @pl.when(page == 0)
    def begin() -> None:
        peak_ref[...] = jnp.full_like(peak_ref, -jnp.inf)
        total_ref[...] = jnp.zeros_like(total_ref)
        o_ref[...] = jnp.zeros_like(o_ref)

    def add_page(is_masked: bool) -> None:
        dtype = q_ref.dtype
        scores = dot(q_ref[...], from_storage(page_ref[...]), dtype, contracted=(1, 1)) * scale
        values = from_storage(page_ref[:, :rank])
        if is_masked:
            token = lax.div(lax.broadcasted_iota(jnp.int32, (queries, 1), 0), heads)
            key = lax.broadcasted_iota(jnp.int32, (1, page_size), 1)
            scores = jnp.where(key - token <= first, scores, -jnp.inf)
            # The page's tail is another request's leavings, and a zero weight would not hide a NaN.
            is_real = lax.broadcasted_iota(jnp.int32, (page_size, 1), 0) < context
            values = jnp.where(is_real, values, 0)
        peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
        weights, shrink = jnp.exp(scores - peak), jnp.exp(peak_ref[...] - peak)
        total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
        o_ref[...] = o_ref[...] * shrink + dot(weights, values, dtype)
        peak_ref[...] = peak

    is_behind = first >= page_size - 1  # every token of the tile sees all of this page
    pl.when(is_behind)(partial(add_page, False))
    pl.when(~is_behind & (context > 0))(partial(add_page, True))

    @pl.when((context > 0) & (context <= page_size))
    def finish() -> None:
        o_ref[...] /= total_ref[...]
        log_sum_ref[...] = peak_ref[...] + jnp.log(total_ref[...])


def attend(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    rank: int,
    scale: float,
    schedule: AttentionSchedule,
    interpret: bool,
) -> tuple[Array, Array]:
    """As `xla.attend`."""
    (tokens, heads, width), (_, page_size, _) = q.shape, pages.shape
    size = min(max(schedule.query_rows // heads, 1), rows.stride or tokens)
    row_tiles = -(-rows.lengths // size)
    most = min(tokens, (tokens + rows.count * (size - 1)) // size)
    count, row, index = enumerate_tiles(row_tiles, most)
    first = rows.positions[row] + index * size
    context = jnp.minimum(first + size, (rows.positions + rows.lengths)[row])
    members = (rows.starts[row] + index * size)[:, None] + jnp.arange(size)
    queries = q[jnp.minimum(members, tokens - 1)].reshape(most, size * heads, width)

    def page_index(
        tile: Array, page: Array, row: Ref, _: Ref, context: Ref, table: Ref
    ) -> tuple[Array | int, ...]:
        last = lax.div(context[tile] - 1, page_size)  # later steps stay there, and fetch nothing
        return table[row[tile], jnp.minimum(page, last)], 0, 0

    def tile_block(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, size * heads, columns), lambda tile, *_: (tile, 0, 0))

    output, log_sum_exp = pl.pallas_call(
        partial(_kernel, heads=heads, scale=scale),
        out_shape=[jax.ShapeDtypeStruct((most, size * heads, n), jnp.float32) for n in (rank, 1)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(count, pl.cdiv((rows.positions + rows.lengths).max(), page_size)),
            in_specs=[tile_block(width), pl.BlockSpec((None, page_size, width), page_index)],
            out_specs=[tile_block(rank), tile_block(1)],
            scratch_shapes=[pltpu.VMEM((size * heads, 1), jnp.float32)] * 2,
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="mla_decode" if rows.stride == 1 else "mla_prefill",
    )(row, first, context, page_table, queries, pages)

    own_row, offset, real = rows.locate(tokens)
    place = jnp.where(real, (jnp.cumsum(row_tiles) - row_tiles)[own_row] * size + offset, 0)
    return (
        jnp.where(real[:, None, None], output.reshape(-1, heads, rank)[place], 0),
        jnp.where(real[:, None], log_sum_exp.reshape(-1, heads)[place], 0),
    )
