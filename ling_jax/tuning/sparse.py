"""Defines the workloads of sparse attention's kernels. By default, one sequence decodes."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shaped

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.sparse import api, reference
from ling_jax.kernels.sparse.schedule import GatherSchedule, ScoreSchedule, TopKSchedule
from ling_jax.kernels.weight import to_storage
from ling_jax.modules.step import PAGE_SIZE
from ling_jax.tuning.workload import Workload, against_xla, equal_rows


def index_scores(
    tokens: int = 1,
    heads: int = 32,
    width: int = 128,
    page: int = PAGE_SIZE,
    dtype: str = "bfloat16",
    context: int | None = None,
) -> Workload:
    """Returns the indexer's workload, in which each token has a sequence of its own.

    Without a `context`, the sequences have 2,048 pages between them.
    """
    pages = -(-context // PAGE_SIZE) if context else max(16, 2048 // tokens)
    rows = equal_rows(tokens, 1, pages * PAGE_SIZE - 1)
    table = np.arange(tokens * pages, dtype=np.int32).reshape(tokens, pages)
    counts = np.full(tokens, pages * page, np.int32)

    def run(
        backend: Backend, schedule: ScoreSchedule | None, q: Array, weights: Array, keys: Array
    ) -> Array:
        held = to_storage(keys), rows, table, counts
        scores: Array = api.index_scores(q, weights, *held, backend, schedule)
        return scores[:, : pages * page]

    q: Any = Shaped((tokens, heads, width), dtype)
    keys: Any = Shaped((tokens * pages, page, width), dtype)
    return Workload(
        *ScoreSchedule.key(q, keys, rows),
        *against_xla(run, ScoreSchedule),
        (q, Shaped((tokens, heads), "f4"), keys),
        {
            "pages": tuple(
                n * max(1, PAGE_SIZE // page) for n in (1, 2, 4, 8, 16) if n <= 2 * page // 8
            )
        },
    )


def top_k(tokens: int = 1, keys: int = 131072, k: int = 2048) -> Workload:
    """Returns the workload of choosing the best `k` of `keys` scores for each token."""
    counts = np.full(tokens, keys, np.int32)
    scores: Any = Shaped((tokens, keys), "f4")
    return Workload(
        *TopKSchedule.key(scores, k),
        lambda x, **schedule: api.top_k(x, counts, k, "ascend", TopKSchedule(**schedule)),
        jax.vmap(lambda x: reference.top_k(x, k)),
        (scores,),
        {"block": (8, 16, 32), "rows": (16, 32, 64)},
    )


def gathered(
    tokens: int = 1,
    heads: int = 4,
    width: int = 576,
    rank: int = 512,
    budget: int = 2048,
    pool: int = 1,
    dtype: str = "bfloat16",
) -> Workload:
    """Returns the workload of attending to blocks that lie at random among 32,768 latents."""
    pages: Any = Shaped((256, PAGE_SIZE, width), dtype)
    size = tokens, budget // pool + (pool > 1)
    blocks = np.random.default_rng(0).integers(256 * PAGE_SIZE // pool, size=size, dtype=np.int32)
    starts: Any = blocks * pool
    counts = np.full(tokens, budget, np.int32)

    def run(
        backend: Backend, schedule: GatherSchedule | None, q: Array, pages: Array
    ) -> tuple[Array, Array]:
        chosen = to_storage(pages), starts, counts, pool
        return api.attend_gathered(q, *chosen, rank, width**-0.5, backend, schedule)

    q: Any = Shaped((tokens, heads, width), dtype)
    return Workload(
        *GatherSchedule.key(q, starts, pool, rank),
        *against_xla(run, GatherSchedule),
        (q, pages),
        {"latents": (64, 128, 256), "splits": (2, 4, 8, 16, 32)},
    )
