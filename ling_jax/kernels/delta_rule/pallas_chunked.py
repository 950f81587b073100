"""The chunked form in one kernel: each head factorises a chunk, advances its state, and goes on."""

from functools import partial

import jax
from jax import Array

from ling_jax.kernels.delta_rule.chunk_indices import (
    index_chunks,
    read_factors,
    scan_chunks,
    token_specs,
)
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.rows import Rows


def recur(
    inputs: Inputs, pool: Array, rows: Rows, schedule: KdaSchedule, interpret: bool
) -> tuple[Array, Array]:
    """Computes what `xla.recur` does."""
    v = inputs.v
    return scan_chunks(
        f"{inputs.rule}_chunked",
        partial(read_factors, schedule, inputs.rule),
        index_chunks(rows, len(v), schedule.chunk),
        [x.reshape(len(v), -1) for x in inputs.arrays()],
        token_specs(inputs, schedule.value_split, schedule),
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        pool,
        schedule,
        interpret,
    )
