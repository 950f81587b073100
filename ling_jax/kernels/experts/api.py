"""The routed experts on any backend."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense.schedule import MatmulSchedule, tuning_key
from ling_jax.kernels.dispatch import Implementations, differentiated_as
from ling_jax.kernels.experts import cpu, pallas, reference, xla
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.tuned import tuned_schedule
from ling_jax.kernels.weight import Weight, to_storage

Matrices = tuple[Weight, Weight, Weight]  # the stacked gate, up and down projections


@partial(jax.jit, static_argnums=(4, 5, 6, 7))  # so that layers share one trace and lowering
def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: Matrices,
    limit: float | None,
    dtype: jnp.dtype,
    backend: Backend,
    schedule: MatmulSchedule | None = None,
) -> Array:
    """Computes `xla.mix_experts` on a backend."""
    run = _MIX_EXPERTS.on(backend, schedule)
    return run(x, chosen, weights, matrices, limit=limit, dtype=dtype)


def _mix_natively(
    x: Array, chosen: Array, weights: Array, matrices: Matrices, **constants: Any
) -> Array:
    run = cpu.mix_experts if cpu.takes(matrices) else xla.mix_experts
    return run(x, chosen, weights, matrices, **constants)


def _mix_with_pallas(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: Matrices,
    *,
    limit: float | None,
    dtype: jnp.dtype,
    backend: Backend,
    schedule: MatmulSchedule | None,
) -> Array:
    x = x.astype(dtype)
    stacks = [matrix.data for matrix in matrices]
    if not all(matrix.is_plain for matrix in matrices):
        chosen, stacks = _dequantise_chosen(chosen, matrices, dtype)
    key = tuning_key(chosen.size, stacks[0], x.dtype)
    schedule = schedule or tuned_schedule(MatmulSchedule, *key, backend) or MatmulSchedule()
    kernel = partial(pallas.mix_experts, limit=limit, schedule=schedule)
    return run_on(backend, kernel, x, chosen, weights, stacks)


def _dequantise_chosen(
    chosen: Array, matrices: Matrices, dtype: jnp.dtype
) -> tuple[Array, list[Array]]:
    """Returns the choices among only the chosen experts, and plain stacks of those experts."""
    experts = matrices[0].shape[0]
    used = jnp.unique(chosen, size=min(experts, chosen.size), fill_value=experts)
    places = jnp.where(chosen < experts, jnp.searchsorted(used, chosen), len(used))
    return places, [to_storage(x.pick(used).dequantised().astype(dtype)) for x in matrices]


_MIX_EXPERTS = Implementations(
    xla=differentiated_as(xla.mix_experts, reference.mix_experts),
    cpu=_mix_natively,
    pallas=_mix_with_pallas,
)
