"""Chunked KDA in one kernel: each head factorises a chunk, advances its state, and goes on."""

from functools import partial

import jax
from jax import Array

from ling_jax.kernels.delta_rule.chunk_indices import (
    index_chunks,
    read_factors,
    scan_chunks,
    token_specs,
)
from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.delta_rule.xla import Inputs
from ling_jax.kernels.rows import Rows


def kda_rows(
    inputs: Inputs, pool: Array, rows: Rows, schedule: KdaSchedule, interpret: bool
) -> tuple[Array, Array]:
    """Computes what `xla.kda_rows` does."""
    v = inputs[2]
    return scan_chunks(
        "kda_chunked",
        partial(read_factors, schedule),
        index_chunks(rows, len(v), schedule.chunk),
        [x.reshape(len(v), -1) for x in inputs],
        token_specs(pool, schedule.value_split, schedule),
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        pool,
        schedule,
        interpret,
    )
