"""Paged multi-head latent attention (MLA) on any backend."""

from functools import partial
from typing import Any

import jax
from jax import Array

from ling_jax.kernels.attention import cpu, pallas, reference, xla
from ling_jax.kernels.attention.schedule import AttentionSchedule, tuning_key
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dispatch import Implementations, differentiated_as
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import tuned_schedule


def _attend_with_pallas(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    *,
    backend: Backend,
    schedule: AttentionSchedule | None,
    **constants: Any,
) -> tuple[Array, Array]:
    name, shape = tuning_key(q, pages, rows, len(constants["value_channels"]))
    schedule = schedule or tuned_schedule(AttentionSchedule, name, shape, backend)
    schedule = schedule or AttentionSchedule()
    return pallas.attend(q, pages, rows, page_table, name, backend, schedule, **constants)


_IMPLEMENTATIONS = Implementations(
    xla=differentiated_as(xla.attend, reference.attend), cpu=cpu.attend, pallas=_attend_with_pallas
)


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
    """Computes causal attention of q [tokens, heads, width] over each row's cached latents.

    `pages` is [pages, page_size, width]. A latent is the key of every head, and its first `rank`
    channels are the value. Returns the output [tokens, heads, rank] and the scores' log-sum-exp
    [tokens, heads], both float32. `xla.attend` describes the other arguments. The xla backend is
    differentiable for rows with a stride.
    """
    implementation = _IMPLEMENTATIONS.on(backend, schedule)
    return implementation(
        q, pages, rows, page_table, value_channels=range(rank), scale=scale, ways=ways
    )
