"""Attention over latents that each token has chosen, with an online softmax.

The grid is (token, split). The splits take a token's latents in turn, a buffer at a time, and all
have the same trip count, so that two of them can share a cube.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.attention.softmax import NO_PEAK, merge
from ling_jax.kernels.pallas import Ref, dot
from ling_jax.kernels.sparse.schedule import GatherSchedule
from ling_jax.kernels.weight import from_storage

COPIES = 8  # in an iteration of the loop that gathers


def _kernel(
    starts_ref: Ref,
    count_ref: Ref,
    q_ref: Ref,
    latents_ref: Ref,
    o_ref: Ref,
    log_sum_ref: Ref,
    buffer_ref: Ref,
    semaphore: Ref,
    *,
    pool: int,
    scale: float,
    splits: int,
) -> None:
    token, split = pl.program_id(0), pl.program_id(1)
    (heads, rank), size, dtype = o_ref.shape, buffer_ref.shape[0], q_ref.dtype
    count, runs = count_ref[token], size // pool

    def gather(first: Array) -> None:
        """Fills the buffer with runs of latents. Past the token's last, it repeats that one."""

        def copy(run: Array) -> Any:
            start = starts_ref[token, lax.min(lax.div(first, pool) + run, lax.div(count - 1, pool))]
            source, target = pl.ds(start, pool), pl.ds(run * pool, pool)
            return pltpu.make_async_copy(latents_ref.at[source], buffer_ref.at[target], semaphore)

        batch = math.gcd(runs, COPIES)

        @pl.loop(0, runs // batch)
        def start(iteration: Array) -> None:
            for run in range(batch):
                copy(iteration * batch + run).start()

        @pl.loop(0, runs)
        def wait(run: Array) -> None:
            copy(run).wait()

    def add(iteration: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, output = carry
        first = (iteration * splits + split) * size
        gather(first)
        values = from_storage(buffer_ref[:, :rank])
        if pool > 1:  # an unfinished block ends in leavings, and a zero weight would not hide a NaN
            values = jnp.where(
                lax.broadcasted_iota(jnp.int32, (size, 1), 0) < count - first, values, 0
            )
        scores = dot(q_ref[...], from_storage(buffer_ref[...]), dtype, contracted=(1, 1)) * scale
        is_real = lax.broadcasted_iota(jnp.int32, (1, size), 1) < count - first
        scores = jnp.where(is_real, scores, -jnp.inf)
        peak = jnp.maximum(old_peak, scores.max(1, keepdims=True))
        weights, shrink = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        total = total * shrink + weights.sum(1, keepdims=True)
        return peak, total, output * shrink + dot(weights, values, dtype)

    start = jnp.full((heads, 1), NO_PEAK), jnp.zeros((heads, 1)), jnp.zeros((heads, rank))
    peak, total, output = lax.fori_loop(0, pl.cdiv(count, splits * size), add, start)
    total = jnp.maximum(total, 1)  # the peak's own weight, unless there was no key
    o_ref[...], log_sum_ref[...] = output / total, peak + jnp.log(total)


def attend(
    q: Array,
    latents: Array,
    starts: Array,
    counts: Array,
    pool: int,
    rank: int,
    scale: float,
    schedule: GatherSchedule,
    interpret: bool,
) -> tuple[Array, Array]:
    """Computes what `api.attend_gathered` does, with the pages end to end."""
    (tokens, heads, width), most = q.shape, starts.shape[1] * pool
    size = pl.cdiv(min(schedule.latents, most), pool) * pool
    splits = min(schedule.splits, pl.cdiv(most, size))

    def result(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, heads, columns), lambda token, split, *_: (split, token, 0, 0)
        )

    parts = pl.pallas_call(
        partial(_kernel, pool=pool, scale=scale, splits=splits),
        out_shape=[
            jax.ShapeDtypeStruct((splits, tokens, heads, n), jnp.float32) for n in (rank, 1)
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(tokens, splits),
            in_specs=[
                pl.BlockSpec((None, heads, width), lambda token, *_: (token, 0, 0)),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=[result(rank), result(1)],
            scratch_shapes=[pltpu.VMEM((size, width), latents.dtype), pltpu.SemaphoreType.DMA],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 2),
        interpret=interpret,
        name="mla_gathered",
    )(starts, counts, q, latents)
    output, log_sum = merge(*parts)
    return output, log_sum[..., 0]
