"""An exact top-k, with no sort and no scatter.

Mosaic has neither. A long list is first narrowed by its peaks, so that no round chooses among more
than k blocks' worth. A round has two kernels:

- `top_k_count` finds the k-th score by bisecting its 32 bits. It then counts the chosen scores up
  to each one, in rows of 128, by matmuls with triangles of ones.
- `top_k_list` finds the column at which that count passes each number from 0 to k - 1.

Counts that enter a matmul are at most 128, so bfloat16 holds them.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.pallas import Ref, dot
from ling_jax.kernels.sparse.peaks import (
    LANES,
    call_options,
    in_rows,
    iota,
    keep_first,
    top_k_in_rounds,
)
from ling_jax.kernels.sparse.schedule import TopKSchedule

SMALLEST_ROUND = 16 * LANES
INFINITY = 0x7F800000  # its bits


def _count(
    count_ref: Ref, scores_ref: Ref, within_ref: Ref, start_ref: Ref, end_ref: Ref, *, k: int
) -> None:
    """Counts the chosen scores: up to each within its row, before the row, and to its end."""
    x = keep_first(scores_ref[...], count_ref[pl.program_id(0)])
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
        up_to = jnp.where(iota((LANES, LANES), 0) <= iota((LANES, LANES), 1), 1.0, 0.0)
        above = jnp.where(iota((len(x), len(x)), 1) < iota((len(x), len(x)), 0), 1.0, 0.0)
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
    following = iota((1, lanes), 1) + (pl.program_id(1) * lanes + 1).astype(jnp.float32)
    has_begun, has_ended = (jnp.clip(following - x[...], 0, 1) for x in (start_ref, end_ref))
    within = dot(within_ref[...], has_begun - has_ended, jnp.bfloat16, contracted=(0, 0))
    following -= (has_ended * end_ref[...]).max(0, keepdims=True)
    column = jnp.clip(following - within, 0, 1).sum(0, keepdims=True)
    columns_ref[...] = (has_ended.sum(0, keepdims=True) * LANES + column).astype(jnp.int32)


def top_k(scores: Array, counts: Array, k: int, schedule: TopKSchedule, interpret: bool) -> Array:
    """Computes what `api.top_k` does, but the entries left over may hold anything."""
    return top_k_in_rounds(_one_round, SMALLEST_ROUND, scores, counts, k, schedule, interpret)


def _one_round(scores: Array, counts: Array, k: int, interpret: bool) -> Array:
    rows = in_rows(scores, 16)
    (tokens, height, _), tiles = rows.shape, pl.cdiv(k, LANES)
    kinds = (LANES, jnp.bfloat16), (1, jnp.float32), (1, jnp.float32)
    specs = [pl.BlockSpec((None, height, n), lambda token, *_: (token, 0, 0)) for n, _ in kinds]
    counted = pl.pallas_call(
        partial(_count, k=k),
        [jax.ShapeDtypeStruct((tokens, height, n), dtype) for n, dtype in kinds],
        grid_spec=pltpu.PrefetchScalarGridSpec(1, (tokens,), specs[:1], specs),
        **call_options("top_k_count", (tokens,), interpret),
    )(counts, rows)
    columns: Array = pl.pallas_call(
        _list,
        jax.ShapeDtypeStruct((tokens, 1, tiles * LANES), jnp.int32),
        grid=(tokens, tiles),
        in_specs=specs,
        out_specs=pl.BlockSpec((None, 1, LANES), lambda token, tile: (token, 0, tile)),
        **call_options("top_k_list", (tokens, tiles), interpret),
    )(*counted)
    return columns[:, 0, :k]
