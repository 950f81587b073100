"""Dense products on any backend."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense import cpu, pallas, xla
from ling_jax.kernels.dense.operands import as_operand
from ling_jax.kernels.dense.schedule import MatmulSchedule, choose_schedule, choose_schedules
from ling_jax.kernels.dispatch import Implementations
from ling_jax.kernels.library import suits_panels
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.weight import Weight, from_storage

MAX_NATIVE_HEAD_TOKENS = 32  # beyond which XLA's matmul repays its copy of a plain matrix


@partial(jax.jit, static_argnums=(2, 3, 4))  # so that layers share one trace and lowering
def project(
    x: Array,
    weight: Weight,
    dtype: jnp.dtype,
    backend: Backend,
    schedule: MatmulSchedule | None = None,
) -> Array:
    """Maps [tokens, in] to float32 [tokens, out], with operands of `dtype`, or int8 for W8A8."""
    return _PROJECT.on(backend, schedule)(x, weight, dtype)


@partial(jax.jit, static_argnums=(2, 3))
def project_rounded(x: Array, weight: Weight, dtype: jnp.dtype, backend: Backend) -> Array:
    """Gives `project`'s result in `dtype`, which a kernel can do as it stores the sums."""
    return _PROJECT_ROUNDED.on(backend)(x, weight, dtype).astype(dtype)


def project_all(
    x: Array, weights: Sequence[Weight], dtype: jnp.dtype, backend: Backend
) -> list[Array]:
    """Applies `project` with each of several matrices. Those in panels share a native call."""
    results: dict[int, Array] = {}
    native = [n for n, weight in enumerate(weights) if weight.in_panels and reads_panels(backend)]
    for format in dict.fromkeys(weights[n].format for n in native):
        alike = [n for n in native if weights[n].format == format]
        results.update(zip(alike, cpu.project(x, [weights[n] for n in alike], dtype), strict=True))
    schedules = choose_schedules(len(x), weights, jnp.dtype(dtype), backend)
    return [
        results[n] if n in results else project(x, weight, dtype, backend, schedules[n])
        for n, weight in enumerate(weights)
    ]


def project_exactly(x: Array, matrix: Array, backend: Backend) -> Array:
    """Multiplies x [tokens, in] by a small plain matrix [out, in], in float32."""
    return _PROJECT_EXACTLY.on(backend)(x, matrix)


def project_heads(
    x: Array, weight: Weight, rows: range, dtype: jnp.dtype, backend: Backend, *, sums_rows: bool
) -> Array:
    """Multiplies each head of x [tokens, heads, n] by some `rows` of its part of a plain matrix.

    The sum runs down those rows, or else along them.
    """
    matrices = rearrange(weight.data, "(head row) column -> head row column", head=x.shape[1])
    return _PROJECT_HEADS.on(backend)(x, matrices, rows, dtype, sums_rows)


def reads_panels(backend: Backend) -> bool:
    return backend == "cpu"


def wants_panels(weight: Weight, local_shape: Sequence[int], backend: Backend) -> bool:
    """Says whether a loader should put each rank's slice of a matrix in panels."""
    if len(local_shape) == 3 and not weight.inputs.is_default:  # XLA multiplies such experts
        return False
    return reads_panels(backend) and suits_panels(local_shape, weight.format, weight.block)


def _project_natively(x: Array, weight: Weight, dtype: jnp.dtype) -> Array:
    if weight.in_panels:
        return cpu.project(x, [weight], dtype)[0]
    return xla.project_weight(x, weight, dtype)


def _project_with_pallas(
    x: Array,
    weight: Weight,
    dtype: jnp.dtype,
    *,
    backend: Backend,
    schedule: MatmulSchedule | None,
    is_rounded: bool = False,
) -> Array:
    schedule = schedule or choose_schedule(len(x), weight, jnp.dtype(dtype), backend)
    result = dtype if is_rounded else jnp.float32
    kernel = partial(pallas.project, schedule=schedule, backend=backend, result=result)
    return run_on(backend, kernel, as_operand(x, weight, dtype), weight)


def _project_exactly_with_xla(x: Array, matrix: Array) -> Array:
    return xla.contract("ti,oi->to", x, matrix, jnp.float32)


def _project_exactly_natively(x: Array, matrix: Array) -> Array:
    if len(x) > MAX_NATIVE_HEAD_TOKENS:
        return _project_exactly_with_xla(x, matrix)
    return cpu.project_heads(x[:, None], matrix[None], range(len(matrix)), False)[:, 0]


def _project_heads_with_xla(
    x: Array, matrices: Array, rows: range, dtype: jnp.dtype, sums_rows: bool
) -> Array:
    part = from_storage(matrices[:, rows.start : rows.stop])
    return xla.contract("thr,hrc->thc" if sums_rows else "thc,hrc->thr", x, part, dtype)


def _project_heads_natively(
    x: Array, matrices: Array, rows: range, dtype: jnp.dtype, sums_rows: bool
) -> Array:
    if len(x) > MAX_NATIVE_HEAD_TOKENS:
        return _project_heads_with_xla(x, matrices, rows, dtype, sums_rows)
    return cpu.project_heads(x, matrices, rows, sums_rows)


_PROJECT = Implementations(
    xla=xla.project_weight, cpu=_project_natively, pallas=_project_with_pallas
)
_PROJECT_ROUNDED = replace(_PROJECT, pallas=partial(_project_with_pallas, is_rounded=True))
_PROJECT_EXACTLY = Implementations(
    xla=_project_exactly_with_xla, cpu=_project_exactly_natively, pallas=None
)
_PROJECT_HEADS = Implementations(
    xla=_project_heads_with_xla, cpu=_project_heads_natively, pallas=None
)
