"""Sparse attention's three kernels, on any backend. XLA's forms serve the cpu backend too."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dispatch import Implementations
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse import ascend_top_k, pallas_attend, pallas_scores, pallas_top_k, xla
from ling_jax.kernels.sparse.schedule import GatherSchedule, ScoreSchedule, TopKSchedule
from ling_jax.kernels.tuned import tuned_schedule


@partial(jax.jit, static_argnums=(6, 7))  # so that layers share one trace and lowering
def index_scores(
    q: Array,
    weights: Array,
    keys: Array,
    rows: Rows,
    page_table: Array,
    counts: Array,
    backend: Backend,
    schedule: ScoreSchedule | None = None,
) -> Array:
    """Scores the first `counts` keys in the pages of each token's row, as [tokens, keys].

    There is a column for every key that the table could hold, and perhaps more. Those past a
    token's count may hold anything.
    """
    return _INDEX_SCORES.on(backend, schedule)(q, weights, keys, rows, page_table, counts)


@partial(jax.jit, static_argnames=("k", "backend", "schedule"))
def top_k(
    scores: Array, counts: Array, k: int, backend: Backend, schedule: TopKSchedule | None = None
) -> Array:
    """Returns the columns [tokens, k] of the best of each token's first `counts` scores, in order.

    It is exact. Ties go to the lower column, and NaN counts as -inf. Zeros fill what is left over.
    """
    columns = _TOP_K.on(backend, schedule)(scores, counts, k)
    return jnp.where(jnp.arange(k) < counts[:, None], columns, 0)


@partial(jax.jit, static_argnums=(4, 5, 6, 7, 8))
def attend_gathered(
    q: Array,
    pages: Array,
    starts: Array,
    counts: Array,
    pool: int,
    rank: int,
    scale: float,
    backend: Backend,
    schedule: GatherSchedule | None = None,
) -> tuple[Array, Array]:
    """Returns attention of q [tokens, heads, width] over its own latents, and the log-sum-exp.

    Those are the first `counts` in runs of `pool`, which begin at `starts` [tokens, runs] in the
    pages laid end to end.
    """
    latents = pages.reshape(-1, pages.shape[2])
    run = _ATTEND_GATHERED.on(backend, schedule)
    return run(q, latents, starts, counts, pool, rank, scale)


def _index_scores_with_pallas(
    q: Array,
    weights: Array,
    keys: Array,
    rows: Rows,
    page_table: Array,
    counts: Array,
    *,
    backend: Backend,
    schedule: ScoreSchedule | None,
) -> Array:
    tuned = schedule or tuned_schedule(ScoreSchedule, *ScoreSchedule.key(q, keys, rows), backend)
    kernel = partial(pallas_scores.index_scores, schedule=tuned or ScoreSchedule())
    return run_on(backend, kernel, q, weights, keys, rows, page_table, counts)


def _top_k_with_pallas(
    kernels: Callable[..., Array],
    scores: Array,
    counts: Array,
    k: int,
    *,
    backend: Backend,
    schedule: TopKSchedule | None,
) -> Array:
    tuned = schedule or tuned_schedule(TopKSchedule, *TopKSchedule.key(scores, k), backend)
    kernel = partial(kernels, k=k, schedule=tuned or TopKSchedule.default(scores, k))
    return run_on(backend, kernel, scores, counts)


def _attend_gathered_with_pallas(
    q: Array,
    latents: Array,
    starts: Array,
    counts: Array,
    pool: int,
    rank: int,
    scale: float,
    *,
    backend: Backend,
    schedule: GatherSchedule | None,
) -> tuple[Array, Array]:
    key = GatherSchedule.key(q, starts, pool, rank)
    chosen = schedule or tuned_schedule(GatherSchedule, *key, backend) or GatherSchedule.default(q)
    kernel = partial(pallas_attend.attend, pool=pool, rank=rank, scale=scale, schedule=chosen)
    return run_on(backend, kernel, q, latents, starts, counts)


_INDEX_SCORES = Implementations(
    xla=xla.index_scores, cpu=xla.index_scores, pallas=_index_scores_with_pallas
)
_TOP_K = Implementations(
    xla=xla.top_k,
    cpu=xla.top_k,
    pallas=partial(_top_k_with_pallas, pallas_top_k.top_k),
    ascend=partial(_top_k_with_pallas, ascend_top_k.top_k),
)
_ATTEND_GATHERED = Implementations(
    xla=xla.attend_gathered, cpu=xla.attend_gathered, pallas=_attend_gathered_with_pallas
)
