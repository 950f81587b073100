"""The chunked form in two kernels, for when there are fewer heads than cores.

The first factorises every chunk of every head, side by side. Only the second, a few small matmuls
for each chunk, must take a head's chunks in order. The factors pass through memory.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.delta_rule.chunk import Factors, operand_type
from ling_jax.kernels.delta_rule.chunk_indices import (
    ChunkIndices,
    index_chunks,
    read_factors,
    scan_chunks,
    token_specs,
)
from ling_jax.kernels.delta_rule.inputs import Inputs, Rule
from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.rows import Rows


def _factorise(
    block_ref: Ref,
    slot_ref: Ref,
    begin_ref: Ref,
    end_ref: Ref,
    fresh_ref: Ref,
    *refs: Ref,
    schedule: KdaSchedule,
    rule: Rule,
) -> None:
    indices = ChunkIndices(block_ref, slot_ref, begin_ref, end_ref, fresh_ref)
    count = len(_stored(rule))
    factors = read_factors(
        schedule, rule, indices, pl.program_id(0), pl.program_id(2), refs[:-count]
    )
    for ref, name in zip(refs[-count:], _stored(rule), strict=True):
        ref[...] = getattr(factors, name)


def _stored(rule: Rule) -> list[str]:
    """Names the factors that pass from the first kernel to the second."""
    absent = ("recall", "inverse") if rule == "lightning" else ()
    return [name for name in Factors._fields if name not in absent]


def _stored_factors(
    rule: Rule, indices: ChunkIndices, head: Array, step: Array, refs: Sequence[Ref]
) -> Factors:
    stored = {name: ref[...] for name, ref in zip(_stored(rule), refs, strict=True)}
    return Factors._make(map(stored.get, Factors._fields))


def _factor_specs(shapes: Sequence[tuple[int, int]], split: int) -> list[pl.BlockSpec]:
    """Returns specs for factors [heads, chunks, ...]. Only the first, the values, is split."""
    (chunk, value_width), *others = shapes
    values = pl.BlockSpec(
        (None, None, chunk, value_width // split),
        lambda head, part, step, *_: (head, step, 0, part),
    )
    return [values] + [
        pl.BlockSpec((None, None, *shape), lambda head, part, step, *_: (head, step, 0, 0))
        for shape in others
    ]


def recur(
    inputs: Inputs, pool: Array, rows: Rows, schedule: KdaSchedule, interpret: bool
) -> tuple[Array, Array]:
    """Computes what `xla.recur` does."""
    v, chunk, (_, heads, key_width, value_width) = inputs.v, schedule.chunk, pool.shape
    indices = index_chunks(rows, len(v), chunk)
    count = len(indices.block)
    rule = inputs.rule
    widths = {"values": value_width, "inverse": chunk, "attention": chunk}
    shapes = [(chunk, widths.get(name, key_width)) for name in _stored(rule)[:-1]]
    types = [operand_type(inputs.q)] * len(shapes) + [jnp.float32]
    shapes.append((1, inputs.g.shape[2]))
    factors = pl.pallas_call(
        partial(_factorise, schedule=schedule, rule=rule),
        out_shape=[
            jax.ShapeDtypeStruct((heads, count, *shape), dtype)
            for shape, dtype in zip(shapes, types, strict=True)
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(indices),
            grid=(heads, 1, count),
            in_specs=token_specs(inputs, 1, schedule),
            out_specs=_factor_specs(shapes, 1),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3),
        interpret=interpret,
        name=f"{rule}_factorise",
    )(*indices, *(x.reshape(len(v), -1) for x in inputs.arrays()))
    return scan_chunks(
        f"{rule}_advance",
        partial(_stored_factors, rule),
        indices,
        factors,
        _factor_specs(shapes, schedule.value_split),
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        pool,
        schedule,
        interpret,
    )
