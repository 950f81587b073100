"""Paged attention with an online softmax, for prefill and for decode.

A *group* of query heads shares each cached key and value, so a matmul's rows are one group's heads
for a few tokens of one sequence; in decode, for one token. The grid is (tile, part, split of the
context, step), where a part is half of the tile's tokens for a block of key-value heads. Parts and
splits take the same branches, so a pair of vector cores can share a cube.

The splits take pages in turn, and a *round* is one page for each. A tile begins with *wide* steps,
of several rounds that all its tokens see whole, and then takes a round at a time under a mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.attention.pages import as_slice, count_kv_heads
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.attention.softmax import NO_PEAK, merge
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.pallas import Ref, dot, run_on
from ling_jax.kernels.rows import Rows, enumerate_tiles
from ling_jax.kernels.weight import from_storage

MANY_QUERIES = 64


class Tiles(NamedTuple):
    """The plan of the query tiles: an array with an entry for each tile, or a ref to it."""

    row: Array
    first: Array  # its first token's position
    length: Array  # of its sequence
    wide: Array  # how many of its steps are wide
    steps: Array

    def round_at(self, tile: Array, step: Array, pages: int) -> Array:
        """Returns the first round that a step takes."""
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
    group: int,
    head_blocks: int,
    value_channels: range,
    scale: float,
    span: int,
    schedule: AttentionSchedule,
) -> None:
    """Runs one grid step. The queries, results and scratch are [kv_heads, queries, n]."""
    *page_refs, o_ref, log_sum_ref, peak_ref, total_ref = refs
    tiles = Tiles(row_ref, first_ref, length_ref, wide_ref, steps_ref)
    tile, part, split, step = map(pl.program_id, range(4))
    half = lax.div(part, head_blocks)
    kv_heads, queries, width = q_ref.shape
    page_size, dtype = page_refs[0].shape[0], q_ref.dtype
    round_start = tiles.round_at(tile, step, schedule.pages) * schedule.splits * span
    page_start = round_start + split * span

    def read(page_ref: Ref, head: int, channels: range) -> Array:
        head_index = (head,) if page_ref.ndim == 3 else ()
        return from_storage(page_ref[:, *head_index, as_slice(channels)])

    def score(page_ref: Ref, head: int) -> Array:
        keys = read(page_ref, head, range(width))
        return dot(q_ref[head], keys, dtype, contracted=(1, 1)) * scale

    def add(head: int, scores: Sequence[Array], values: Sequence[Array]) -> None:
        peak = jnp.maximum(peak_ref[head], reduce(jnp.maximum, scores).max(axis=1, keepdims=True))
        weights, shrink = [jnp.exp(x - peak) for x in scores], jnp.exp(peak_ref[head] - peak)
        mixed = reduce(jnp.add, (dot(*pair, dtype) for pair in zip(weights, values, strict=True)))
        total_ref[head] = total_ref[head] * shrink + reduce(jnp.add, weights).sum(1, keepdims=True)
        o_ref[head] = o_ref[head] * shrink + mixed
        peak_ref[head] = peak

    def add_masked(may_pass_the_end: bool) -> None:
        token = lax.div(lax.broadcasted_iota(jnp.int32, (queries, 1), 0), group)
        key = lax.broadcasted_iota(jnp.int32, (1, page_size), 1)
        first = first_ref[tile] + half * (queries // group) - page_start
        for head in range(kv_heads):
            values = read(page_refs[0], head, value_channels)
            if may_pass_the_end:
                # The page's tail holds stale data, and a zero weight would not hide a NaN.
                position = lax.broadcasted_iota(jnp.int32, (page_size, 1), 0)
                values = jnp.where(position < length_ref[tile] - page_start, values, 0)
            scores = jnp.where(key - token <= first, score(page_refs[0], head), -jnp.inf)
            add(head, [scores], [values])

    @pl.when(step == 0)
    def begin() -> None:
        peak_ref[...] = jnp.full_like(peak_ref, NO_PEAK)
        total_ref[...] = jnp.zeros_like(total_ref)
        o_ref[...] = jnp.zeros_like(o_ref)

    # With many queries, the softmax of half the pages is worth running beside the rest's matmuls.
    is_halved = queries >= MANY_QUERIES and schedule.pages >= 4
    together = pl.cdiv(schedule.pages, 2) if is_halved else schedule.pages

    @pl.when(step < wide_ref[tile])
    def add_wide() -> None:
        for head in range(kv_heads):
            scores = [score(ref, head) for ref in page_refs]
            values = [read(ref, head, value_channels) for ref in page_refs]
            for start in range(0, len(page_refs), together):
                add(head, scores[start : start + together], values[start : start + together])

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
) -> tuple[Array | int, Tiles]:
    """Returns how many tiles of `size` tokens are in use, and a plan with room for the most."""
    ends = rows.positions + rows.lengths
    count: Array | int
    if rows.stride == size:  # each row is a tile
        count = rows.count
        row = jnp.arange(count, dtype=jnp.int32)
        first = rows.positions
        length = ends
        is_used = rows.lengths > 0
    else:
        most = min(tokens, (tokens + rows.count * (size - 1)) // size)
        count, row, index = enumerate_tiles(-(-rows.lengths // size), most)
        first = rows.positions[row] + index * size
        length = ends[row]
        is_used = jnp.arange(most) < count
    round_size = schedule.splits * span
    wide = jnp.maximum(first + 1, 0) // (schedule.pages * round_size)
    rounds = pl.cdiv(jnp.maximum(jnp.minimum(first + size, length), 1), round_size)
    steps = rounds - wide * (schedule.pages - 1)
    return count, Tiles(row, first, length, wide, jnp.where(is_used, steps, 0))


def _page_index(number: int, span: int, schedule: AttentionSchedule) -> Callable[..., Any]:
    """Returns the index map of a step's page `number`. An unused page is not fetched again."""

    def index(tile: Array, _: Array, split: Array, step: Array, *refs: Ref) -> Any:
        tiles, table = Tiles(*refs[:-1]), refs[-1]
        uses = tiles.wide[tile] if number else tiles.steps[tile]
        step = jnp.minimum(step, jnp.maximum(uses - 1, 0))
        page = (tiles.round_at(tile, step, schedule.pages) + number) * schedule.splits + split
        last = lax.div(jnp.maximum(tiles.length[tile] - 1, 0), span)
        return table[tiles.row[tile], jnp.minimum(page, last)], 0, 0

    return index


def _page_spec(pages: Array, index: Callable[..., Any], head_blocks: int) -> pl.BlockSpec:
    """Returns the block of a page that holds the key-value heads of a grid step's part."""
    if pages.ndim == 3:
        return pl.BlockSpec((None, *pages.shape[1:]), index)

    def index_with_heads(tile: Array, part: Array, *others: Any) -> Any:
        page, *_ = index(tile, part, *others)
        return page, 0, lax.rem(part, head_blocks), 0

    _, page_size, kv_heads, channels = pages.shape
    return pl.BlockSpec((None, page_size, kv_heads // head_blocks, channels), index_with_heads)


def attend(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    name: str,
    backend: Backend,
    schedule: AttentionSchedule,
    **constants: Any,
) -> tuple[Array, Array]:
    """Computes what `xla.attend` does with the same `constants`, in a kernel called `name`."""
    # The Ascend's many cores take a head each. A TPU cannot cut a block's last two axes so finely.
    head_blocks = count_kv_heads(pages) if backend == "ascend" else 1
    useful = 2 * pl.cdiv(page_table.shape[1], 2)  # a split for each page, in pairs
    schedule = replace(schedule, splits=min(schedule.splits, useful))
    launch = partial(_launch, name=name, head_blocks=head_blocks, schedule=schedule, **constants)
    return run_on(backend, launch, q, pages, rows, page_table)


def _launch(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    *,
    value_channels: range,
    scale: float,
    ways: int,
    name: str,
    head_blocks: int,
    schedule: AttentionSchedule,
    interpret: bool,
) -> tuple[Array, Array]:
    """Gathers the queries into tiles, runs the kernel, and merges the splits of each token."""
    tokens, heads, width = q.shape
    kv_heads = count_kv_heads(pages)
    group = heads // kv_heads
    span = ways * pages.shape[1]
    longest = rows.stride or tokens
    half = min(max(schedule.query_rows // group, 1), longest)
    halves = 2 if half < longest else 1
    size = halves * half
    count, tiles = _plan_tiles(rows, tokens, size, span, schedule)
    if rows.stride == size:
        by_tile = q.reshape(rows.count, size, heads, width)
    else:
        starts = tiles.first + (rows.starts - rows.positions)[tiles.row]
        by_tile = q[jnp.minimum(starts[:, None] + jnp.arange(size), tokens - 1)]
    axes = {"half": halves, "kv": kv_heads, "group": group}
    by_part = "tile (half t) (kv group) n -> tile (half kv) (t group) n"
    queries = rearrange(by_tile, by_part, **axes)
    block = kv_heads // head_blocks, half * group

    def result(columns: int) -> pl.BlockSpec:
        shape = None, None, *block, columns
        return pl.BlockSpec(shape, lambda tile, part, split, *_: (split, tile, part, 0, 0))

    query = pl.BlockSpec((None, *block, width), lambda tile, part, *_: (tile, part, 0, 0))
    page_indices = (_page_index(number, span, schedule) for number in range(schedule.pages))
    result_widths = len(value_channels), 1
    kernel = partial(
        _kernel,
        group=group,
        head_blocks=head_blocks,
        value_channels=value_channels,
        scale=scale,
        span=span,
        schedule=schedule,
    )
    outputs, log_sums = pl.pallas_call(
        kernel,
        out_shape=[
            jax.ShapeDtypeStruct((schedule.splits, *queries.shape[:3], n), jnp.float32)
            for n in result_widths
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(tiles) + 1,
            grid=(count, halves * head_blocks, schedule.splits, tiles.steps.max()),
            in_specs=[query, *(_page_spec(pages, index, head_blocks) for index in page_indices)],
            out_specs=[result(n) for n in result_widths],
            scratch_shapes=[pltpu.VMEM((*block, 1), jnp.float32)] * 2,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",) * 3 + ("arbitrary",)
        ),
        interpret=interpret,
        name=name,
    )(*tiles, page_table, queries, *[pages] * schedule.pages)

    own_row, offset, real = rows.locate(tokens)
    by_token = "split tile (half kv) (t group) n -> split (tile half t) (kv group) n"
    parts = [rearrange(x, by_token, **axes) for x in (outputs, log_sums)]
    if rows.stride != size:
        row_tiles = -(-rows.lengths // size)
        place = jnp.where(real, (jnp.cumsum(row_tiles) - row_tiles)[own_row] * size + offset, 0)
        parts = [x[:, place] for x in parts]
    output, log_sum = merge(*parts)
    return jnp.where(real[:, None, None], output, 0), jnp.where(real[:, None], log_sum[..., 0], 0)
