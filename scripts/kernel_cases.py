"""Small launches of each of Ling's kernels, as (function, arguments) on a given backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ascend_xla_backend.jax_types import Function, PyTree
from ling_jax import kernels
from ling_jax.kernels import KdaSchedule
from ling_jax.kernels.activation import SwiGlu
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense.api import project
from ling_jax.kernels.dense.schedule import MatmulSchedule
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse import api as sparse
from ling_jax.kernels.sparse.schedule import GatherSchedule, ScoreSchedule, TopKSchedule
from ling_jax.kernels.weight import Weight, to_storage

Case = tuple[Function, tuple[PyTree, ...]]


def normal(seed: int, *shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def kda(time: int, schedule: KdaSchedule | None, dtype: DTypeLike, backend: Backend) -> Case:
    q, k, v, g = normal(0, 4, 1, time, 3, 32)
    q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    inputs = (
        *(x.astype(dtype) for x in (q, k, v)),
        -5 / (1 + jnp.exp(3 - 3 * g)),
        (jnp.tanh(v[..., 0]) + 1) / 2,
    )
    return partial(kernels.kda, backend=backend, schedule=schedule), (
        *inputs,
        normal(1, 1, 3, 32, 32),
    )


def attention(
    is_decode: bool, schedule: AttentionSchedule, dtype: DTypeLike, backend: Backend
) -> Case:
    """Three sequences and a padding row. Pages hold NaN wherever no sequence has written."""
    lengths = np.array([1, 1, 1, 0] if is_decode else [11, 1, 20, 0], np.int32)
    positions, starts = np.array([37, 0, 15, 0], np.int32), lengths.cumsum(dtype=np.int32) - lengths
    table = np.random.default_rng(0).permutation(12).reshape(4, 3).astype(np.int32)
    pages = np.full((12, 16, 48), np.nan, np.float32)
    for row, context in enumerate(positions + lengths):
        at = np.arange(context)
        pages[table[row, at // 16], at % 16] = normal(row, context, 48)
    fields: Any = starts, lengths, positions, np.arange(4), 1 if is_decode else None
    rows = Rows(*fields)
    q = normal(9, 4 if is_decode else 34, 4, 48).astype(dtype)
    function = partial(attend, rank=32, scale=0.2, backend=backend, schedule=schedule)
    return function, (q, to_storage(jnp.asarray(pages, dtype)), rows, table)


def index_scores(dtype: DTypeLike, backend: Backend) -> Case:
    """Two sequences with a draft each, and a padding row."""
    index, lengths, positions = np.array([[0, 1, 2], [2, 2, 0], [300, 40, 0]], np.int32)
    table = np.random.default_rng(0).permutation(15).reshape(3, 5).astype(np.int32)
    rows, counts = (
        Rows(2 * index, lengths, positions, index, 2),
        np.array([301, 302, 41, 42, 0, 0], np.int32),
    )
    q, keys = normal(0, 6, 4, 32).astype(dtype), to_storage(normal(2, 15, 64, 32).astype(dtype))
    function = partial(sparse.index_scores, backend=backend, schedule=ScoreSchedule(2))
    return function, (q, normal(1, 6, 4), keys, rows, table, counts)


def top_k(dtype: DTypeLike, backend: Backend) -> Case:
    """Rounded scores, so that many tie. One token has fewer than k."""
    function = partial(sparse.top_k, k=150, backend=backend, schedule=TopKSchedule(8, 8))
    return function, (jnp.round(4 * normal(0, 2, 70_000)), np.array([69_000, 90], np.int32))


def gathered(pool: int, dtype: DTypeLike, backend: Backend) -> Case:
    """The last token has chosen nothing."""
    starts = (
        np.random.default_rng(0).integers(64 // pool, size=(3, 40 // pool), dtype=np.int32) * pool
    )
    arrays = normal(0, 3, 4, 48).astype(dtype), to_storage(normal(1, 4, 16, 48).astype(dtype))
    options = pool, 32, 0.2, backend, GatherSchedule(latents=16)
    return lambda *x: sparse.attend_gathered(*x, *options), (
        *arrays,
        starts,
        np.array([39, 5, 0], np.int32),
    )


def experts(dtype: DTypeLike, backend: Backend) -> Case:
    """Expert 1 has most of the tokens, expert 2 none, and one token chooses none."""
    chosen = np.random.default_rng(0).choice([0, 1, 1, 1, 3], (21, 2)).astype(np.int32)
    chosen[5] = 4
    shapes = (4, 40, 256), (4, 40, 256), (4, 256, 40)
    stacks = ((normal(n, *shape) / 8).astype(jnp.bfloat16) for n, shape in enumerate(shapes))
    matrices = tuple(Weight(to_storage(stack), format="bfloat16") for stack in stacks)
    options = {
        "activation": SwiGlu(1.5),
        "dtype": jnp.dtype(dtype),
        "schedule": MatmulSchedule(16, 128, 128),
    }
    arguments = normal(5, 21, 256), chosen, abs(normal(6, 21, 2)), matrices
    return partial(mix_experts, backend=backend, **options), arguments


def matmul(dtype: DTypeLike, backend: Backend) -> Case:
    weight = Weight((normal(1, 150, 384) / 16).astype(jnp.bfloat16), format="bfloat16")
    options = {"dtype": jnp.dtype(dtype), "schedule": MatmulSchedule(16, 128, 128)}
    return partial(project, backend=backend, **options), (normal(0, 20, 384), weight)


CASES: dict[str, Callable[[DTypeLike, Backend], Case]] = {
    "kda_chunked": partial(kda, 70, KdaSchedule()),
    "kda_staged": partial(kda, 70, KdaSchedule("staged", value_split=2)),
    "kda_recurrent": partial(kda, 2, None),
    "mla_prefill": partial(attention, False, AttentionSchedule(16, pages=2)),
    "mla_decode": partial(attention, True, AttentionSchedule(splits=2)),
    "index_scores": index_scores,
    "top_k": top_k,
    "mla_gathered": partial(gathered, 4),
    "experts": experts,
    "matmul": matmul,
}
