"""Defines each kernel's workload at a given shape, with its reference and its schedules.

The defaults are one rank's share of Ling-3.0-flash under TP 8. Float arguments are only shapes,
for which the tuner draws standard normal values, so each function first brings those into range.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shaped

from ling_jax.kernels.activation import SWIGLU
from ling_jax.kernels.attention import api as attention
from ling_jax.kernels.attention import schedule as attention_schedule
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense import api as dense
from ling_jax.kernels.dense import schedule as matmul_schedule
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.experts.pallas import MAX_UNSORTED_TOKENS
from ling_jax.kernels.grouped_attention import schedule as gqa_schedule
from ling_jax.kernels.grouped_attention.api import attend_grouped
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import Weight, to_storage
from ling_jax.tuning import linear_attention, sparse
from ling_jax.tuning.workload import Workload, against_xla, equal_rows


def _mla(
    is_decode: bool,
    tokens: int,
    context: int = 4096,
    heads: int = 4,
    width: int = 576,
    rank: int = 512,
    page: int = 128,
    dtype: str = "bfloat16",
) -> Workload:
    """Returns the workload of multi-head latent attention (MLA) over a paged cache."""
    rows, table = _paged_rows(is_decode, tokens, context, page)

    def run(
        backend: Backend,
        schedule: attention_schedule.AttentionSchedule | None,
        q: Array,
        pages: Array,
    ) -> tuple[Array, Array]:
        stored = to_storage(pages)
        return attention.attend(q, stored, rows, table, rank, width**-0.5, backend, schedule)

    q: Any = Shaped((tokens, heads, width), dtype)
    pages: Any = Shaped((table.size, page, width), dtype)
    return Workload(
        *attention_schedule.tuning_key(q, pages, rows, rank),
        *against_xla(run, attention_schedule.AttentionSchedule),
        (q, pages),
        {"pages": (2, 4, 6, 8), "splits": (2, 10, 20, 40)}
        if is_decode
        else {"pages": (2, 4, 8), "query_rows": (32, 64, 128)},
    )


def _gqa(
    is_decode: bool,
    tokens: int,
    context: int = 4096,
    heads: int = 4,
    kv_heads: int = 1,
    width: int = 128,
    page: int = 128,
    dtype: str = "bfloat16",
) -> Workload:
    """Returns the workload of grouped-query attention (GQA) over a paged cache.

    The defaults are one rank's share of Qwen3-8B under TP 8.
    """
    rows, table = _paged_rows(is_decode, tokens, context, page)

    def run(
        backend: Backend,
        schedule: attention_schedule.AttentionSchedule | None,
        q: Array,
        pages: Array,
    ) -> tuple[Array, Array]:
        return attend_grouped(q, to_storage(pages), rows, table, width**-0.5, backend, schedule)

    q: Any = Shaped((tokens, heads, width), dtype)
    pages: Any = Shaped((table.size, page, kv_heads, 2 * width), dtype)
    return Workload(
        *gqa_schedule.tuning_key(q, pages, rows),
        *against_xla(run, attention_schedule.AttentionSchedule),
        (q, pages),
        {"pages": (2, 4, 8)}
        | ({"splits": (1, 2, 4, 8, 16)} if is_decode else {"query_rows": (64, 128, 256)}),
    )


def _paged_rows(is_decode: bool, tokens: int, context: int, page: int) -> tuple[Rows, Any]:
    """Returns a step's rows and page table. Each sequence has `context` tokens after the step."""
    count, length = (tokens, 1) if is_decode else (1, tokens)
    context = max(context, length)
    table = np.arange(count * -(-context // page), dtype=np.int32).reshape(count, -1)
    return equal_rows(count, length, context - length), table


def _weight(matrix: Array) -> Weight:
    """Scales a standard normal matrix so that its products have unit variance."""
    return Weight(to_storage(matrix * matrix.shape[-1] ** -0.5))


def matmul(
    tokens: int = 4096, inputs: int = 2560, outputs: int = 512, dtype: str = "bfloat16"
) -> Workload:
    """Returns the workload of a dense projection."""

    def run(
        backend: Backend, schedule: matmul_schedule.MatmulSchedule | None, x: Array, matrix: Array
    ) -> Array:
        return dense.project(x, _weight(matrix), x.dtype, backend, schedule)

    arguments: Any = Shaped((tokens, inputs), dtype), Shaped((outputs, inputs), dtype)
    return Workload(
        *matmul_schedule.tuning_key(tokens, arguments[1], arguments[0].dtype),
        *against_xla(run, matmul_schedule.MatmulSchedule),
        arguments,
        {
            "rows": (64, 128, 256, 512, 1536),
            "columns": (32, 64, 128, 256, 512, 1024),
            "depth": (8192,),  # the compiler sums on the cube in any case
        },
    )


def experts(
    tokens: int = 32768,
    inputs: int = 2560,
    outputs: int = 768,
    experts: int = 64,
    ranks: int = 8,
    dtype: str = "bfloat16",
) -> Workload:
    """Returns the workload of one rank's routed experts.

    `tokens` counts (token, expert) pairs. They fall at random on `ranks` ranks, each of which has
    `experts` experts.
    """
    per_token = math.gcd(tokens, 8)
    drawn = np.random.default_rng(0).integers(
        ranks * experts, size=(tokens // per_token, per_token)
    )
    chosen = np.minimum(drawn, experts).astype(np.int32)

    def run(
        backend: Backend,
        schedule: matmul_schedule.MatmulSchedule | None,
        x: Array,
        weights: Array,
        *stacks: Array,
    ) -> Array:
        matrices = tuple(map(_weight, stacks))
        return mix_experts(x, chosen, weights, matrices, SWIGLU, x.dtype, backend, schedule)

    if len(chosen) <= MAX_UNSORTED_TOKENS:  # a tile has them all, and narrow blocks share out best
        space: dict[str, tuple[int, ...]] = {"rows": (64,), "columns": (16, 20, 32, 48, 64, 128)}
    else:
        space = {"rows": (32, 64, 96, 160), "columns": (64, 128, 256)}
    x: Any = Shaped((len(chosen), inputs), dtype)
    up: Any = Shaped((experts, outputs, inputs), dtype)
    return Workload(
        *matmul_schedule.tuning_key(tokens, up, x.dtype),
        *against_xla(run, matmul_schedule.MatmulSchedule),
        (x, Shaped(chosen.shape, "f4"), up, up, Shaped((experts, inputs, outputs), dtype)),
        space | {"depth": (8192,)},
    )


WORKLOADS: dict[str, Callable[..., Workload]] = {
    **linear_attention.WORKLOADS,
    "mla_prefill": partial(_mla, False, tokens=4096),
    "mla_decode": partial(_mla, True, tokens=32),
    "gqa_prefill": partial(_gqa, False, tokens=4096),
    "gqa_decode": partial(_gqa, True, tokens=32),
    "index_scores": sparse.index_scores,
    "top_k": sparse.top_k,
    "mla_gathered": sparse.gathered,
    "matmul": matmul,
    "experts": experts,
}
