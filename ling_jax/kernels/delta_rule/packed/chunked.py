"""Chunked KDA over a packed batch, in the two stages of `pallas_staged.py`.

Each sequence is cut into chunks from its own first token, so sequences are independent, and the
second stage takes them side by side. Sequence n's chunks are numbered from
(cu_seqlens[n] + n * (chunk - 1)) // chunk, which needs no sum over the others. Some numbers are
then left unused, and all are below (tokens + sequences * (chunk - 1)) // chunk.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.delta_rule.blocks import head_column
from ling_jax.kernels.delta_rule.chunk import Factors, advance, factorise, operand_type
from ling_jax.kernels.delta_rule.packed.batch import (
    BATCH_SPECS,
    IN_MEMORY,
    PackedBatch,
    normalised,
    token_range,
)
from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.pallas import Ref


def chunk_kda(
    batch: PackedBatch[Array], chunks: Array, initial: Array, schedule: KdaSchedule
) -> tuple[Array, Array, Factors]:
    """Advances each sequence from its `initial` state, [sequences, heads, value, key].

    `chunks` is the count of chunk numbers. Returns the output, the final states, and the factors
    [chunks, heads, ...]. Those are only scratch, but as results their length is the caller's.
    """
    sequences, heads, width, _ = initial.shape
    chunk = schedule.chunk
    capacity = (len(batch.q) + sequences * (chunk - 1)) // chunk
    shapes = [(chunk, width)] * 4 + [(chunk, chunk)] * 2 + [(1, width)]
    types = [operand_type(batch.q)] * 6 + [jnp.float32]

    def of_chunk(shape: tuple[int, int]) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, *shape),
            lambda number, head: (number, head, 0, 0),
            pipeline_mode=pl.Buffered(schedule.buffers),
        )

    factors = pl.pallas_call(
        partial(_factorise, schedule=schedule),
        [
            jax.ShapeDtypeStruct((capacity, heads, *shape), dtype)
            for shape, dtype in zip(shapes, types, strict=True)
        ],
        grid=(chunks, heads),
        in_specs=[BATCH_SPECS],
        out_specs=[of_chunk(shape) for shape in shapes],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 2),
        name="kda_factorise",
    )(batch)

    part = width // schedule.value_split
    state = pl.BlockSpec(
        (None, None, part, width),
        lambda sequence, head, part: (sequence, head, part, 0),
        pipeline_mode=pl.Buffered(schedule.buffers),
    )
    output, final = pl.pallas_call(
        _advance,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (batch.v, initial)],
        grid=(batch.sequences, heads, schedule.value_split),
        in_specs=[BATCH_SPECS, [IN_MEMORY] * len(factors), state],
        out_specs=[IN_MEMORY, state],
        scratch_shapes=[pltpu.VMEM((width, part), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3),
        name="kda_advance",
    )(batch, list(factors), initial)
    return output, final, Factors(*factors)


def _first_chunk(start: Array, sequence: Array, chunk: int) -> Array:
    return lax.div(start + sequence * (chunk - 1), chunk)


def _sequence_of(batch: PackedBatch[Ref], number: Array, chunk: int) -> Array:
    """Finds by bisection the last sequence whose chunks start at or before `number`."""
    last = batch.sequences[...] - 1
    found = jnp.int32(0)
    for bit in reversed(range((batch.cu_seqlens.shape[0] - 2).bit_length())):
        tried = jnp.minimum(found + 2**bit, last)
        is_reached = _first_chunk(batch.cu_seqlens[tried], tried, chunk) <= number
        found = jnp.where(is_reached, tried, found)
    return found


def _is_real(count: Array, chunk: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, (chunk, 1), 0) < count


def _factorise(batch: PackedBatch[Ref], *factor_refs: Ref, schedule: KdaSchedule) -> None:
    number = pl.program_id(0)
    head = pl.program_id(1)
    chunk, width = factor_refs[0].shape
    sequence = _sequence_of(batch, number, chunk)
    start, length = token_range(batch, sequence)
    offset = jnp.clip((number - _first_chunk(start, sequence, chunk)) * chunk, 0, length)
    real = _is_real(length - offset, chunk)
    rows = pl.ds(start + offset, chunk)

    def read(ref: Ref) -> Array:
        return pltpu.load(ref.at[rows, pl.ds(head * width, width)], mask=real)

    # `factorise` itself scales q by 1/sqrt(width).
    q = normalised(batch, read(batch.q), batch.settings[0] * width**0.5)
    k = normalised(batch, read(batch.k))
    beta = head_column(pltpu.load(batch.beta.at[rows], mask=real), head)
    dtype = batch.q.dtype
    inputs = q.astype(dtype), k.astype(dtype), read(batch.v), read(batch.g), beta
    factors = factorise(*inputs, real, band=schedule.band, lowest_gate=schedule.lowest_gate)
    for ref, factor in zip(factor_refs, factors, strict=True):
        ref[...] = factor


def _advance(
    batch: PackedBatch[Ref],
    factor_refs: list[Ref],
    initial_ref: Ref,
    o_ref: Ref,
    final_ref: Ref,
    state_ref: Ref,
) -> None:
    sequence = pl.program_id(0)
    head = pl.program_id(1)
    factors = Factors(*factor_refs)
    chunk = factors.keys.shape[2]
    part, width = initial_ref.shape
    first_value = pl.program_id(2) * part
    start, length = token_range(batch, sequence)
    first = _first_chunk(start, sequence, chunk)

    state_ref[...] = initial_ref[...].T

    @pl.loop(0, lax.div(length + (chunk - 1), chunk))
    def solve_chunk(index: Array) -> None:
        values = factors.values[first + index, head, :, pl.ds(first_value, part)]
        others = jax.tree.map(lambda ref: ref[first + index, head], factors[1:])
        state_ref[...], output = advance(state_ref[...], Factors(values, *others))
        rows = pl.ds(start + index * chunk, chunk)
        window = o_ref.at[rows, pl.ds(head * width + first_value, part)]
        real = _is_real(length - index * chunk, chunk)
        pltpu.store(window, output.astype(o_ref.dtype), mask=real)

    final_ref[...] = state_ref[...].T
