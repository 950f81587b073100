"""Dense products on any backend."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense import cpu, pallas, xla
from ling_jax.kernels.dense.schedule import MatmulSchedule, tuning_key
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.tuned import tuned_schedule
from ling_jax.kernels.weight import PANEL, Weight, from_storage

MAX_WIDENED_ROWS = 1024
MAX_NATIVE_HEAD_TOKENS = 32  # beyond which XLA's matmul repays its copy of a plain matrix


@partial(jax.jit, static_argnums=(2, 3, 4))  # so that layers share one trace and lowering
def project(
    x: Array,
    weight: Weight,
    dtype: jnp.dtype,
    backend: Backend,
    schedule: MatmulSchedule | None = None,
) -> Array:
    """[tokens, in] to float32 [tokens, out], with operands of `dtype`."""

    def multiply(matrix: Array) -> Array:
        if backend in ("xla", "cpu"):
            return xla.project(x, from_storage(matrix), dtype)
        key = tuning_key(len(x), matrix, jnp.dtype(dtype))
        chosen = schedule or tuned_schedule(MatmulSchedule, *key, backend) or MatmulSchedule()
        return run_on(backend, partial(pallas.project, schedule=chosen), x.astype(dtype), matrix)

    if backend == "cpu" and weight.in_panels:
        return cpu.project(x, [weight], dtype)[0]
    if weight.is_plain:
        return multiply(weight.data)
    return _tile_by_tile(weight, lambda tile: multiply(tile.widened().astype(dtype)))


def project_all(
    x: Array, weights: Sequence[Weight], dtype: jnp.dtype, backend: Backend
) -> list[Array]:
    """`project` for each of several matrices."""
    results: dict[int, Array] = {}
    native = [n for n, weight in enumerate(weights) if backend == "cpu" and weight.in_panels]
    for format in dict.fromkeys(weights[n].format for n in native):
        alike = [n for n in native if weights[n].format == format]
        results.update(zip(alike, cpu.project(x, [weights[n] for n in alike], dtype), strict=True))
    return [
        results[n] if n in results else project(x, weight, dtype, backend)
        for n, weight in enumerate(weights)
    ]


def project_exactly(x: Array, matrix: Array, backend: Backend) -> Array:
    """In float32, by a small plain matrix."""
    if backend == "cpu" and len(x) <= MAX_NATIVE_HEAD_TOKENS:  # XLA would first copy the matrix
        return cpu.project_heads(x[:, None], matrix[None], range(len(matrix)), False)[:, 0]
    return xla.contract("ti,oi->to", x, matrix, jnp.float32)


def _tile_by_tile(weight: Weight, multiply: Callable[[Weight], Array]) -> Array:
    """In a loop, or XLA would widen every layer's matrices at the start of a step."""
    outputs, unit = weight.shape[0], math.lcm(PANEL, weight.block[0])
    size = max(unit, min(MAX_WIDENED_ROWS, outputs // 2) // unit * unit)
    whole, rest = divmod(outputs, size)
    parts = [multiply(weight.rows(whole * size, rest))] if rest else []
    if whole:
        tiles = lax.map(lambda tile: multiply(weight.rows(tile * size, size)), jnp.arange(whole))
        parts.insert(0, rearrange(tiles, "tile t out -> t (tile out)"))
    return jnp.concatenate(parts, axis=1)


def project_heads(
    x: Array, weight: Weight, rows: range, dtype: jnp.dtype, backend: Backend, *, sums_rows: bool
) -> Array:
    """Each head of x [tokens, heads, n] times some `rows` of its own part of a plain matrix.

    The sum runs down those rows, or else along them.
    """
    matrices = rearrange(weight.data, "(head row) column -> head row column", head=x.shape[1])
    if backend == "cpu" and len(x) <= MAX_NATIVE_HEAD_TOKENS:
        return cpu.project_heads(x, matrices, rows, sums_rows)
    part = from_storage(matrices[:, rows.start : rows.stop])
    return xla.contract("thr,hrc->thc" if sums_rows else "thc,hrc->thr", x, part, dtype)
