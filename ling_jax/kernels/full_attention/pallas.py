"""Full attention with an online softmax.

The grid is (head, tile of queries, tile of keys). It ends at the last tile that has a real key, and
only that tile is masked.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.attention.softmax import NO_PEAK
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.full_attention.tiles import by_head
from ling_jax.kernels.pallas import Ref, dot, run_on

QUERY_TILE = 64
KEY_TILE = 256
_FRACTAL = 16  # the cube multiplies in squares of this side


def _kernel(
    length_ref: Ref,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    o_ref: Ref,
    peak_ref: Ref,
    total_ref: Ref,
    *,
    scale: float,
) -> None:
    step = pl.program_id(2)
    key_tile = k_ref.shape[0]
    remaining = length_ref[0] - step * key_tile

    def add(is_masked: bool) -> None:
        scores = dot(q_ref[...], k_ref[...], q_ref.dtype, contracted=(1, 1)) * scale
        if is_masked:
            key = lax.broadcasted_iota(jnp.int32, (1, key_tile), 1)
            scores = jnp.where(key < remaining, scores, -jnp.inf)
        peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
        weights = jnp.exp(scores - peak)
        shrink = jnp.exp(peak_ref[...] - peak)
        total_ref[...] = total_ref[...] * shrink + weights.sum(1, keepdims=True)
        o_ref[...] = o_ref[...] * shrink + dot(weights, v_ref[...], q_ref.dtype)
        peak_ref[...] = peak

    @pl.when(step == 0)
    def begin() -> None:
        peak_ref[...] = jnp.full_like(peak_ref, NO_PEAK)
        total_ref[...] = jnp.zeros_like(total_ref)
        o_ref[...] = jnp.zeros_like(o_ref)

    pl.when(remaining > key_tile)(partial(add, is_masked=False))

    @pl.when(remaining <= key_tile)
    def finish() -> None:
        add(is_masked=True)
        o_ref[...] /= jnp.maximum(total_ref[...], 1)  # the peak's own weight, if there was a key


def attend(
    q: Array, k: Array, v: Array, length: Array, scale: float, *, backend: Backend, schedule: None
) -> Array:
    """Computes what `attend_fully` describes."""
    return run_on(backend, partial(_launch, scale=scale), q, k, v, length)


def _launch(q: Array, k: Array, v: Array, length: Array, *, scale: float, interpret: bool) -> Array:
    tokens, heads, channels = q.shape
    width = pl.cdiv(channels, _FRACTAL) * _FRACTAL
    queries = by_head(q, QUERY_TILE, width)
    keys = by_head(k, KEY_TILE, width)
    values = by_head(v, KEY_TILE, width)
    query = pl.BlockSpec((None, QUERY_TILE, width), lambda head, tile, step, _: (head, tile, 0))
    key = pl.BlockSpec((None, KEY_TILE, width), lambda head, tile, step, _: (head, step, 0))
    steps = jnp.maximum(pl.cdiv(length[0], KEY_TILE), 1)
    output = pl.pallas_call(
        partial(_kernel, scale=scale),
        out_shape=jax.ShapeDtypeStruct(queries.shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(heads, queries.shape[1] // QUERY_TILE, steps),
            in_specs=[query, key, key],
            out_specs=query,
            scratch_shapes=[pltpu.VMEM((QUERY_TILE, 1), jnp.float32)] * 2,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="full_attention",
    )(length, queries, keys, values)
    return output.swapaxes(0, 1)[:tokens, :, :channels]
