"""The chunk indices by which the chunked kernels scan a ragged batch in place.

There is one grid step for each (sequence, block of `chunk` tokens) that overlap. A block that two
sequences share is read once for each, with the other's tokens masked.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.delta_rule.blocks import head_column, key_head
from ling_jax.kernels.delta_rule.chunk import Factors, advance, factorise
from ling_jax.kernels.delta_rule.decay import finite
from ling_jax.kernels.delta_rule.inputs import Inputs, Rule
from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.rows import Rows, enumerate_tiles


class ChunkIndices(NamedTuple):
    """The chunk of each grid step: arrays with an entry for each or, in a kernel, their refs."""

    block: Array
    slot: Array  # of its sequence's state
    begin: Array  # its first token, within the block
    end: Array
    fresh: Array  # whether its sequence starts from zeros

    def real(self, step: Array, chunk: int) -> Array:
        token = lax.broadcasted_iota(jnp.int32, (chunk, 1), 0)
        return (self.begin[step] <= token) & (token < self.end[step])


def index_chunks(rows: Rows, tokens: int, chunk: int) -> ChunkIndices:
    """Lists a ragged batch's chunks.

    A sequence owns the padding that follows it, so every output block is written. The spare
    steps at the end repeat the last one with no tokens.
    """
    blocks = pl.cdiv(tokens, chunk)
    first = jnp.minimum(rows.starts // chunk, blocks - 1)
    last = jnp.maximum((jnp.append(rows.starts[1:], tokens) - 1) // chunk, first)
    _, row, index = enumerate_tiles(last - first + 1, blocks + rows.count - 1)
    block = first[row] + index
    begin = rows.starts[row] - block * chunk
    return ChunkIndices(
        jnp.minimum(block, blocks - 1),
        rows.slots[row],
        jnp.maximum(begin, 0),
        jnp.minimum(begin + rows.lengths[row], chunk),
        rows.fresh[row].astype(jnp.int32),
    )


def token_specs(inputs: Inputs, split: int, schedule: KdaSchedule) -> list[pl.BlockSpec]:
    """Returns specs for the inputs' arrays, on a grid of (head, part of the values, chunk)."""
    _, heads, value_width = inputs.v.shape
    key_width = inputs.k.shape[2]

    def spec(width: int, column: Callable[[Array, Array], Array | int]) -> pl.BlockSpec:
        return pl.BlockSpec(
            (schedule.chunk, width),
            lambda head, part, step, block, *_: (block[step], column(head, part)),
            pipeline_mode=pl.Buffered(schedule.buffers),
        )

    keys = spec(key_width, lambda head, part: key_head(head, inputs.group))
    values = spec(value_width // split, lambda head, part: head * split + part)
    every_head = spec(heads, lambda head, part: 0)
    gates = spec(key_width, lambda head, part: head) if inputs.rule == "kda" else every_head
    return [keys, keys, values, gates, every_head][: len(inputs.arrays())]


def read_factors(
    schedule: KdaSchedule,
    rule: Rule,
    indices: ChunkIndices,
    head: Array,
    step: Array,
    refs: Sequence[Ref],
) -> Factors:
    """Factorises the chunk in the blocks that `token_specs` gives."""
    q, k, v, g, *betas = (ref[...] for ref in refs)
    real = indices.real(step, schedule.chunk)
    g = g if rule == "kda" else head_column(finite(g), head)
    beta = head_column(betas[0], head) if betas else None
    return factorise(q, k, v, g, beta, real, band=schedule.band, lowest_gate=schedule.lowest_gate)


Reader = Callable[[ChunkIndices, Array, Array, Sequence[Ref]], Factors]


def _scan(
    block_ref: Ref,
    slot_ref: Ref,
    begin_ref: Ref,
    end_ref: Ref,
    fresh_ref: Ref,
    *refs: Ref,
    read: Reader,
) -> None:
    *input_refs, initial_ref, o_ref, state_ref, others_ref = refs
    indices = ChunkIndices(block_ref, slot_ref, begin_ref, end_ref, fresh_ref)
    head, step, chunk = pl.program_id(0), pl.program_id(2), o_ref.shape[0]
    previous = jnp.maximum(step - 1, 0)
    tokens = end_ref[step] - begin_ref[step]

    @pl.when((step == 0) | (slot_ref[step] != slot_ref[previous]))
    def enter_sequence() -> None:
        state_ref[...] = jnp.where(fresh_ref[step] != 0, 0.0, initial_ref[...])

    @pl.when(tokens < chunk)
    def save_other_tokens() -> None:
        @pl.when((step == 0) | (block_ref[step] != block_ref[previous]))
        def enter_block() -> None:
            o_ref[...] = jnp.zeros_like(o_ref)

        others_ref[...] = o_ref[...]

    @pl.when(tokens > 0)
    def solve_chunk() -> None:
        state_ref[...], output = advance(state_ref[...], read(indices, head, step, input_refs))
        o_ref[...] = output.astype(o_ref.dtype)

    @pl.when(tokens < chunk)
    def restore_other_tokens() -> None:
        o_ref[...] = jnp.where(indices.real(step, chunk), o_ref[...], others_ref[...])


def scan_chunks(
    name: str,
    read: Reader,
    indices: ChunkIndices,
    inputs: Sequence[Array],
    specs: Sequence[pl.BlockSpec],
    output: jax.ShapeDtypeStruct,
    pool: Array,
    schedule: KdaSchedule,
    interpret: bool,
) -> tuple[Array, Array]:
    """Carries each head's state through the chunks. `read` gives a chunk's factors.

    The grid is (head, part of the value channels, chunk), and `output` [tokens, heads, value].
    """
    (tokens, heads, _), split = output.shape, schedule.value_split
    key_width, width = pool.shape[2], pool.shape[3] // split
    block = (schedule.chunk, width)
    outputs = pl.BlockSpec(block, lambda head, part, step, at, *_: (at[step], head * split + part))
    state = pl.BlockSpec(
        (None, None, key_width, width),
        lambda head, part, step, _, slot, *__: (slot[step], head, 0, part),
    )
    flat, pool = pl.pallas_call(
        partial(_scan, read=read),
        out_shape=[
            jax.ShapeDtypeStruct((tokens, heads * pool.shape[3]), output.dtype),
            jax.ShapeDtypeStruct(pool.shape, pool.dtype),
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(indices),
            grid=(heads, split, len(indices.block)),
            in_specs=[*specs, state],
            out_specs=[outputs, state],
            scratch_shapes=[pltpu.VMEM(block, output.dtype)],
        ),
        input_output_aliases={len(indices) + len(inputs): 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name=name,
    )(*indices, *inputs, pool)
    return flat.reshape(output.shape), pool
