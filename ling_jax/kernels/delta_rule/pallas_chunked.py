"""The chunked KDA kernel, for prefill.

It reads the flat, token-major arrays where they lie. The last grid axis walks *visits*: one for
each (sequence, block of `chunk` tokens) that overlap. A block that two sequences share is visited
once for each, with the other's tokens masked.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.delta_rule.blocks import head_column
from ling_jax.kernels.delta_rule.chunk import kda_chunk
from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.delta_rule.xla import Inputs
from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.rows import Rows, enumerate_tiles


def _kernel(
    block_ref: Ref,
    slot_ref: Ref,
    begin_ref: Ref,
    end_ref: Ref,
    fresh_ref: Ref,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    g_ref: Ref,
    beta_ref: Ref,
    initial_ref: Ref,
    o_ref: Ref,
    state_ref: Ref,
    *,
    schedule: KdaSchedule,
) -> None:
    head, visit = pl.program_id(0), pl.program_id(2)
    previous = jnp.maximum(visit - 1, 0)
    begin, end = begin_ref[visit], end_ref[visit]

    @pl.when((visit == 0) | (slot_ref[visit] != slot_ref[previous]))
    def enter_sequence() -> None:
        state_ref[...] = jnp.where(fresh_ref[visit] != 0, 0.0, initial_ref[...])

    @pl.when((visit == 0) | (block_ref[visit] != block_ref[previous]))
    def enter_block() -> None:
        o_ref[...] = jnp.zeros_like(o_ref)

    @pl.when(begin < end)
    def solve_chunk() -> None:
        token = lax.broadcasted_iota(jnp.int32, (schedule.chunk, 1), 0)
        real = (begin <= token) & (token < end)
        state_ref[...], output = kda_chunk(
            state_ref[...],
            q_ref[...],
            k_ref[...],
            v_ref[...],
            g_ref[...],
            head_column(beta_ref[...], head),
            real,
            band=schedule.band,
            lowest_gate=schedule.lowest_gate,
        )
        o_ref[...] = jnp.where(real, output.astype(o_ref.dtype), o_ref[...])


def _visits(rows: Rows, tokens: int, chunk: int) -> tuple[Array, ...]:
    """For each visit: its block, its sequence's slot, its tokens in the block, and freshness.

    Sequences own the padding that follows them, so every output block is visited. The spare
    visits at the end repeat the last one with no tokens.
    """
    blocks = pl.cdiv(tokens, chunk)
    first = jnp.minimum(rows.starts // chunk, blocks - 1)
    last = jnp.maximum((jnp.append(rows.starts[1:], tokens) - 1) // chunk, first)
    _, row, index = enumerate_tiles(last - first + 1, blocks + rows.count - 1)
    block = first[row] + index
    begin = rows.starts[row] - block * chunk
    end = begin + rows.lengths[row]
    return (
        jnp.minimum(block, blocks - 1),
        rows.slots[row],
        jnp.maximum(begin, 0),
        jnp.minimum(end, chunk),
        rows.fresh[row].astype(jnp.int32),
    )


def kda_rows(
    inputs: Inputs, pool: Array, rows: Rows, schedule: KdaSchedule, interpret: bool
) -> tuple[Array, Array]:
    """As `xla.kda_rows`."""
    v = inputs[2]
    tokens, heads, _ = v.shape
    chunk, split = schedule.chunk, schedule.value_split
    key_width, value_width = pool.shape[2], pool.shape[3] // split
    visits = _visits(rows, tokens, chunk)

    def token_block(width: int, column: Any, **options: Any) -> pl.BlockSpec:
        return pl.BlockSpec(
            (chunk, width),
            lambda head, part, visit, block, *_: (block[visit], column(head, part)),
            **options,
        )

    buffered = {"pipeline_mode": pl.Buffered(schedule.buffers)}
    keys = token_block(key_width, lambda head, part: head, **buffered)
    values = partial(token_block, value_width, lambda head, part: head * split + part)
    betas = token_block(heads, lambda head, part: 0, **buffered)
    state = pl.BlockSpec(
        (None, None, key_width, value_width),
        lambda head, part, visit, _, slot, *__: (slot[visit], head, 0, part),
    )
    flat = [x.reshape(tokens, -1) for x in inputs]
    output, pool = pl.pallas_call(
        partial(_kernel, schedule=schedule),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (flat[2], pool)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(visits),
            grid=(heads, split, visits[0].shape[0]),
            in_specs=[keys, keys, values(**buffered), keys, betas, state],
            out_specs=[values(), state],
        ),
        input_output_aliases={len(visits) + len(flat): 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="kda_chunked",
    )(*visits, *flat, pool)
    return output.reshape(v.shape), pool
