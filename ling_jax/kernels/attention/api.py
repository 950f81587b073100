"""Paged latent attention on any backend."""

from functools import partial

import jax
from jax import Array

from ling_jax.kernels.attention import cpu, pallas, xla
from ling_jax.kernels.attention.schedule import AttentionSchedule, tuning_key
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import tuned_schedule


@partial(jax.jit, static_argnums=(4, 5, 6, 7, 8))  # so that layers share one trace and lowering
def attend(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    rank: int,
    scale: float,
    backend: Backend,
    schedule: AttentionSchedule | None = None,
    ways: int = 1,
) -> tuple[Array, Array]:
    """As `xla.attend`."""
    if backend == "xla":
        return xla.attend(q, pages, rows, page_table, rank, scale, ways)
    if backend == "cpu":
        return cpu.attend(q, pages, rows, page_table, rank, scale, ways)
    key = tuning_key(q, pages, rows, rank)
    schedule = schedule or tuned_schedule(AttentionSchedule, *key, backend) or AttentionSchedule()
    kernel = partial(pallas.attend, rank=rank, scale=scale, ways=ways, schedule=schedule)
    return run_on(backend, kernel, q, pages, rows, page_table)
