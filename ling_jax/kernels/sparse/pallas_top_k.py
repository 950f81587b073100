"""An exact top-k, with no sort and no scatter.

The k best scores lie in the k blocks with the highest peaks. So `top_k_peaks` shrinks a long list,
again and again, and no round chooses among more than k blocks' worth. A round has two kernels:

- `top_k_count` finds the k-th score by bisecting its 32 bits. It then counts the chosen scores up
  to each one, in rows of 128, by matmuls with triangles of ones.
- `top_k_list` finds the column at which that count passes each number from 0 to k - 1.

Counts that enter a matmul are at most 128, so bfloat16 holds them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.pallas import Ref, dot
from ling_jax.kernels.sparse.schedule import TopKSchedule

LANES = 128
SMALLEST_ROUND = 16 * LANES
INFINITY = 0x7F800000  # its bits


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis).astype(jnp.float32)


def _first(x: Array, count: Array) -> Array:
    """Puts -inf in place of NaN, and of all but the first `count` in row-major order."""
    place = _iota((len(x), 1), 0) * x.shape[1] + _iota((1, x.shape[1]), 1)
    return jnp.where((place - count.astype(jnp.float32) < 0) & (x > -jnp.inf), x, -jnp.inf)


def _peaks(count_ref: Ref, scores_ref: Ref, peaks_ref: Ref) -> None:
    """Finds each block's maximum. It masks full rows, since selecting in short ones is slow."""
    count = count_ref[pl.program_id(0)] - pl.program_id(1) * scores_ref.size

    @pl.when(count > 0)
    def find() -> None:
        peaks_ref[...] = (
            _first(scores_ref[...], count).reshape(peaks_ref.shape[0], -1).max(1, keepdims=True)
        )


def _count(
    count_ref: Ref, scores_ref: Ref, within_ref: Ref, start_ref: Ref, end_ref: Ref, *, k: int
) -> None:
    """Counts the chosen scores: up to each within its row, before the row, and to its end."""
    x = _first(scores_ref[...], count_ref[pl.program_id(0)])
    # Huawei's simulator gives -0 as the magnitude of -0.
    bits = jnp.maximum(lax.bitcast_convert_type(jnp.abs(x), jnp.int32), 0)
    keys = jnp.where(x < 0, -bits, bits)  # whole numbers, in the order of their floats

    def reach(key: Array) -> Array:
        """Returns 1 for each score that is at least `key`, and otherwise 0."""
        return jnp.clip(keys, key - 1, key) - (key - 1)

    def raised(low: Array, key: Array) -> Array:
        return jnp.where(reach(key).sum() >= k, key, low)

    def halve(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        low, step = carry
        return raised(low, low + step), lax.div(step, 2)

    sign = raised(jnp.int32(-INFINITY), jnp.int32(0))
    cut, _ = lax.fori_loop(0, 31, halve, (sign, jnp.int32(2**30)))

    def running(ones: Array) -> tuple[Array, Array, Array]:
        up_to = jnp.where(_iota((LANES, LANES), 0) <= _iota((LANES, LANES), 1), 1.0, 0.0)
        above = jnp.where(_iota((len(x), len(x)), 1) < _iota((len(x), len(x)), 0), 1.0, 0.0)
        start = dot(above, ones, jnp.bfloat16).sum(1, keepdims=True)
        return dot(ones, up_to, jnp.bfloat16) + start, start, start + ones.sum(1, keepdims=True)

    larger = reach(cut + 1).astype(jnp.float32)
    equal, ties = reach(cut).astype(jnp.float32) - larger, k - larger.sum()
    pairs = zip(running(larger), running(equal), strict=True)
    counts, start_ref[...], end_ref[...] = chosen = [a + jnp.minimum(b, ties) for a, b in pairs]
    within_ref[...] = (counts - chosen[1]).astype(within_ref.dtype)


def _list(within_ref: Ref, start_ref: Ref, end_ref: Ref, columns_ref: Ref) -> None:
    """Lists the chosen columns, one a lane. A matmul with a one-hot fetches each one's row."""
    lanes = columns_ref.shape[1]
    following = _iota((1, lanes), 1) + (pl.program_id(1) * lanes + 1).astype(jnp.float32)
    has_begun, has_ended = (jnp.clip(following - x[...], 0, 1) for x in (start_ref, end_ref))
    within = dot(within_ref[...], has_begun - has_ended, jnp.bfloat16, contracted=(0, 0))
    following -= (has_ended * end_ref[...]).max(0, keepdims=True)
    column = jnp.clip(following - within, 0, 1).sum(0, keepdims=True)
    columns_ref[...] = (has_ended.sum(0, keepdims=True) * LANES + column).astype(jnp.int32)


def top_k(scores: Array, counts: Array, k: int, schedule: TopKSchedule, interpret: bool) -> Array:
    """Computes what `api.top_k` does, but the entries left over may hold anything."""
    (tokens, width), block = scores.shape, schedule.block
    if width <= max(k * block, SMALLEST_ROUND):
        return _one_round(scores, counts, k, interpret)
    rows = _in_rows(scores, 1)
    peaks, blocks = _find_peaks(rows, counts, schedule, interpret), rows.reshape(tokens, -1, block)
    best = top_k(peaks, pl.cdiv(counts, block), k, schedule, interpret)
    columns = (best[..., None] * block + jnp.arange(block)).reshape(tokens, -1)
    candidates = jnp.take_along_axis(blocks, best[..., None], axis=1, mode="clip")
    candidates = jnp.where(columns < counts[:, None], candidates.reshape(tokens, -1), -jnp.inf)
    kept = _one_round(candidates, jnp.minimum(counts, k * block), k, interpret)
    return jnp.take_along_axis(columns, kept, axis=1, mode="clip")


def _in_rows(scores: Array, unit: int) -> Array:
    """Reshapes scores to [tokens, rows, lanes], padded to a multiple of `unit` rows."""
    padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % (unit * LANES))))
    return padded.reshape(len(scores), -1, LANES)


def _find_peaks(rows: Array, counts: Array, schedule: TopKSchedule, interpret: bool) -> Array:
    (tokens, height, _), each = rows.shape, LANES // schedule.block
    size = min(schedule.rows, height)
    scores_spec, peaks_spec = (
        pl.BlockSpec((None, *shape), lambda token, step, _: (token, step, 0))
        for shape in ((size, LANES), (size * each, 1))
    )
    grid = tokens, pl.cdiv(counts.max(), size * LANES)
    peaks: Array = pl.pallas_call(
        _peaks,
        jax.ShapeDtypeStruct((tokens, height * each, 1), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(1, grid, [scores_spec], peaks_spec),
        **_options("top_k_peaks", grid, interpret),
    )(counts, rows)
    return peaks[..., 0]


def _one_round(scores: Array, counts: Array, k: int, interpret: bool) -> Array:
    rows = _in_rows(scores, 16)
    (tokens, height, _), tiles = rows.shape, pl.cdiv(k, LANES)
    kinds = (LANES, jnp.bfloat16), (1, jnp.float32), (1, jnp.float32)
    specs = [pl.BlockSpec((None, height, n), lambda token, *_: (token, 0, 0)) for n, _ in kinds]
    counted = pl.pallas_call(
        partial(_count, k=k),
        [jax.ShapeDtypeStruct((tokens, height, n), dtype) for n, dtype in kinds],
        grid_spec=pltpu.PrefetchScalarGridSpec(1, (tokens,), specs[:1], specs),
        **_options("top_k_count", (tokens,), interpret),
    )(counts, rows)
    columns: Array = pl.pallas_call(
        _list,
        jax.ShapeDtypeStruct((tokens, 1, tiles * LANES), jnp.int32),
        grid=(tokens, tiles),
        in_specs=specs,
        out_specs=pl.BlockSpec((None, 1, LANES), lambda token, tile: (token, 0, tile)),
        **_options("top_k_list", (tokens, tiles), interpret),
    )(*counted)
    return columns[:, 0, :k]


def _options(name: str, grid: tuple[Any, ...], interpret: bool) -> dict[str, Any]:
    semantics: Any = ("parallel",) * len(grid)
    params = pltpu.CompilerParams(dimension_semantics=semantics)
    return {"name": name, "compiler_params": params, "interpret": interpret}
