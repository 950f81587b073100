"""Paged grouped-query attention (GQA) on any backend."""

from functools import partial
from typing import Any

import jax
from jax import Array

from ling_jax.errors import LingError
from ling_jax.kernels.attention import cpu, pallas, reference, xla
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dispatch import Implementations, differentiated_as
from ling_jax.kernels.grouped_attention.schedule import default_schedule, tuning_key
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
    name, shape = tuning_key(q, pages, rows)
    schedule = schedule or tuned_schedule(AttentionSchedule, name, shape, backend)
    schedule = schedule or default_schedule(pages, rows, page_table)
    return pallas.attend(q, pages, rows, page_table, name, backend, schedule, **constants)


_IMPLEMENTATIONS = Implementations(
    xla=differentiated_as(xla.attend, reference.attend), cpu=cpu.attend, pallas=_attend_with_pallas
)


@partial(jax.jit, static_argnums=(4, 5, 6, 7))  # so that layers share one trace and lowering
def attend_grouped(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    scale: float,
    backend: Backend,
    schedule: AttentionSchedule | None = None,
    ways: int = 1,
) -> tuple[Array, Array]:
    """Computes causal attention of q [tokens, heads, d] over each row's cached keys and values.

    `pages` is [pages, page_size, kv_heads, 2 * d], with each head's key before its value, and
    already holds this step's tokens. Query head h uses key-value head h // (heads // kv_heads).
    Returns the output [tokens, heads, d] and the scores' log-sum-exp [tokens, heads], both float32.
    `attention.xla.attend` describes the other arguments. The xla backend is differentiable for
    rows with a stride.
    """
    _, heads, width = q.shape
    if pages.ndim != 4 or pages.shape[3] != 2 * width or heads % pages.shape[2]:
        raise LingError(
            f"Pages of shape {pages.shape} do not suit {heads} query heads of width {width}. Give "
            f"[pages, page_size, kv_heads, {2 * width}], where kv_heads divides {heads}."
        )
    implementation = _IMPLEMENTATIONS.on(backend, schedule)
    return implementation(
        q, pages, rows, page_table, value_channels=range(width, 2 * width), scale=scale, ways=ways
    )
