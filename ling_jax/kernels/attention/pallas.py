"""Paged latent attention with an online softmax, for prefill and for decode.

All heads share each cached latent, so a tile's rows are every head of a few tokens of one
sequence; in decode, of one token. The grid is (tile, half of its tokens, split of the context,
step). Halves and splits take the same branches, so a pair of vector cores can share a cube.

The splits take pages in turn, and a *round* is one page for each. A tile begins with *wide* steps,
of several rounds that all its tokens see whole, and then takes a round at a time under a mask.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.attention.softmax import NO_PEAK, merge
from ling_jax.kernels.pallas import Ref, dot
from ling_jax.kernels.rows import Rows, enumerate_tiles
from ling_jax.kernels.weight import from_storage


class Tiles(NamedTuple):
    """Arrays with an entry for each tile or, inside the kernel, their refs."""

    row: Any
    first: Any  # its first token's position
    length: Any  # of its sequence
    wide: Any  # how many of its steps are wide
    steps: Any

    def round_at(self, tile: Array, step: Array, pages: int) -> Array:
        """The first round that a step takes."""
        return step + jnp.minimum(step, self.wide[tile]) * (pages - 1)


def _kernel(
    row_ref: Ref,
    first_ref: Ref,
    length_ref: Ref,
    wide_ref: Ref,
    steps_ref: Ref,
    table_ref: Ref,
    q_ref: Ref,
    *refs: Ref,
    heads: int,
    scale: float,
    span: int,
    schedule: AttentionSchedule,
) -> None:
    *page_refs, o_ref, log_sum_ref, peak_ref, total_ref = refs
    tiles = Tiles(row_ref, first_ref, length_ref, wide_ref, steps_ref)
    tile, half, split, step = map(pl.program_id, range(4))
    (queries, rank), page_size, dtype = o_ref.shape, page_refs[0].shape[0], q_ref.dtype
    round_start = tiles.round_at(tile, step, schedule.pages) * schedule.splits * span
    page_start = round_start + split * span

    def score(page_ref: Ref) -> Array:
        return dot(q_ref[...], from_storage(page_ref[...]), dtype, contracted=(1, 1)) * scale

    def add(scores: Sequence[Array], values: Sequence[Array]) -> None:
        peak = jnp.maximum(peak_ref[...], reduce(jnp.maximum, scores).max(axis=1, keepdims=True))
        weights, shrink = [jnp.exp(x - peak) for x in scores], jnp.exp(peak_ref[...] - peak)
        mixed = reduce(jnp.add, (dot(*pair, dtype) for pair in zip(weights, values, strict=True)))
        total_ref[...] = total_ref[...] * shrink + reduce(jnp.add, weights).sum(1, keepdims=True)
        o_ref[...] = o_ref[...] * shrink + mixed
        peak_ref[...] = peak

    def add_masked(may_pass_the_end: bool) -> None:
        token = lax.div(lax.broadcasted_iota(jnp.int32, (queries, 1), 0), heads)
        key = lax.broadcasted_iota(jnp.int32, (1, page_size), 1)
        first = first_ref[tile] + half * (queries // heads) - page_start
        values = from_storage(page_refs[0][:, :rank])
        if may_pass_the_end:
            # The page's tail is another request's leavings, and a zero weight would not hide a NaN.
            position = lax.broadcasted_iota(jnp.int32, (page_size, 1), 0)
            values = jnp.where(position < length_ref[tile] - page_start, values, 0)
        add([jnp.where(key - token <= first, score(page_refs[0]), -jnp.inf)], [values])

    @pl.when(step == 0)
    def begin() -> None:
        peak_ref[...] = jnp.full_like(peak_ref, NO_PEAK)
        total_ref[...] = jnp.zeros_like(total_ref)
        o_ref[...] = jnp.zeros_like(o_ref)

    @pl.when(step < wide_ref[tile])
    def add_wide() -> None:
        add([score(ref) for ref in page_refs], [from_storage(ref[:, :rank]) for ref in page_refs])

    is_masked = (wide_ref[tile] <= step) & (step < steps_ref[tile])
    is_inside = round_start + schedule.splits * span <= length_ref[tile]
    pl.when(is_masked & is_inside)(partial(add_masked, False))
    pl.when(is_masked & ~is_inside)(partial(add_masked, True))

    @pl.when(step == steps_ref[tile] - 1)
    def finish() -> None:
        total = jnp.maximum(total_ref[...], 1)  # the peak's own weight, unless there was no key
        o_ref[...] /= total
        log_sum_ref[...] = peak_ref[...] + jnp.log(total)


def _plan_tiles(
    rows: Rows, tokens: int, size: int, span: int, schedule: AttentionSchedule
) -> tuple[Array, Tiles]:
    """For tiles of `size` tokens: how many are in use, and the most that there could be."""
    most = min(tokens, (tokens + rows.count * (size - 1)) // size)
    count, row, index = enumerate_tiles(-(-rows.lengths // size), most)
    first, length = rows.positions[row] + index * size, (rows.positions + rows.lengths)[row]
    round_size = schedule.splits * span
    wide = jnp.maximum(first + 1, 0) // (schedule.pages * round_size)
    rounds = pl.cdiv(jnp.maximum(jnp.minimum(first + size, length), 1), round_size)
    steps = rounds - wide * (schedule.pages - 1)
    return count, Tiles(row, first, length, wide, jnp.where(jnp.arange(most) < count, steps, 0))


def _page_index(number: int, span: int, schedule: AttentionSchedule) -> Callable[..., Any]:
    """For a step's page `number`. One that the step does not use stays put, and fetches nothing."""

    def index(tile: Array, _: Array, split: Array, step: Array, *refs: Ref) -> Any:
        tiles, table = Tiles(*refs[:-1]), refs[-1]
        uses = tiles.wide[tile] if number else tiles.steps[tile]
        step = jnp.minimum(step, jnp.maximum(uses - 1, 0))
        page = (tiles.round_at(tile, step, schedule.pages) + number) * schedule.splits + split
        last = lax.div(jnp.maximum(tiles.length[tile] - 1, 0), span)
        return table[tiles.row[tile], jnp.minimum(page, last)], 0, 0

    return index


def attend(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    rank: int,
    scale: float,
    ways: int,
    schedule: AttentionSchedule,
    interpret: bool,
) -> tuple[Array, Array]:
    """As `xla.attend`."""
    (tokens, heads, width), (_, page_size, _) = q.shape, pages.shape
    longest, splits, span = rows.stride or tokens, schedule.splits, ways * page_size
    half = min(max(schedule.query_rows // heads, 1), longest)
    halves = 2 if half < longest else 1
    size = halves * half
    count, tiles = _plan_tiles(rows, tokens, size, span, schedule)
    members = (tiles.first + (rows.starts - rows.positions)[tiles.row])[:, None] + jnp.arange(size)
    queries = q[jnp.minimum(members, tokens - 1)].reshape(-1, halves, half * heads, width)

    def result(columns: int) -> pl.BlockSpec:
        block = None, None, None, half * heads, columns
        return pl.BlockSpec(block, lambda tile, half, split, *_: (split, tile, half, 0, 0))

    query = pl.BlockSpec(
        (None, None, *queries.shape[2:]), lambda tile, half, *_: (tile, half, 0, 0)
    )
    page_indices = (_page_index(number, span, schedule) for number in range(schedule.pages))
    parts, log_sums = pl.pallas_call(
        partial(_kernel, heads=heads, scale=scale, span=span, schedule=schedule),
        out_shape=[
            jax.ShapeDtypeStruct((splits, *queries.shape[:3], n), jnp.float32) for n in (rank, 1)
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(tiles) + 1,
            grid=(count, halves, splits, tiles.steps.max()),
            in_specs=[query, *(pl.BlockSpec((None, page_size, width), x) for x in page_indices)],
            out_specs=[result(rank), result(1)],
            scratch_shapes=[pltpu.VMEM((half * heads, 1), jnp.float32)] * 2,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",) * 3 + ("arbitrary",)
        ),
        interpret=interpret,
        name="mla_decode" if rows.is_decode else "mla_prefill",
    )(*tiles, page_table, queries, *[pages] * schedule.pages)

    own_row, offset, real = rows.locate(tokens)
    row_tiles = -(-rows.lengths // size)
    place = jnp.where(real, (jnp.cumsum(row_tiles) - row_tiles)[own_row] * size + offset, 0)
    by_token = "split tile half (t head) n -> split (tile half t) head n"
    parts, log_sums = (rearrange(x, by_token, head=heads)[:, place] for x in (parts, log_sums))
    output, log_sum = merge(parts, log_sums)
    return jnp.where(real[:, None, None], output, 0), jnp.where(real[:, None], log_sum[..., 0], 0)
