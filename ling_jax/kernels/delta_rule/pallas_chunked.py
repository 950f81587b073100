"""Chunked KDA in one kernel: each head factorises a chunk, advances its state, and goes on."""

from functools import partial

import jax
from jax import Array

from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.delta_rule.visits import plan_visits, read_factors, token_specs, walk_visits
from ling_jax.kernels.delta_rule.xla import Inputs
from ling_jax.kernels.rows import Rows


def kda_rows(
    inputs: Inputs, pool: Array, rows: Rows, schedule: KdaSchedule, interpret: bool
) -> tuple[Array, Array]:
    """As `xla.kda_rows`."""
    v = inputs[2]
    return walk_visits(
        "kda_chunked",
        partial(read_factors, schedule),
        plan_visits(rows, len(v), schedule.chunk),
        [x.reshape(len(v), -1) for x in inputs],
        token_specs(pool, schedule.value_split, schedule),
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        pool,
        schedule,
        interpret,
    )
