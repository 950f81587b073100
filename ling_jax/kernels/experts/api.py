"""The routed experts on any backend."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense.schedule import MatmulSchedule, tuning_key
from ling_jax.kernels.experts import cpu, pallas, xla
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.tuned import tuned_schedule
from ling_jax.kernels.weight import Weight, to_storage


@partial(jax.jit, static_argnums=(4, 5, 6, 7))  # so that layers share one trace and lowering
def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: tuple[Weight, Weight, Weight],
    limit: float | None,
    dtype: jnp.dtype,
    backend: Backend,
    schedule: MatmulSchedule | None = None,
) -> Array:
    """As `xla.mix_experts`."""
    if backend == "cpu" and cpu.takes(matrices):
        return cpu.mix_experts(x, chosen, weights, matrices, limit, dtype)
    if backend in ("xla", "cpu"):
        return xla.mix_experts(x, chosen, weights, matrices, limit, dtype)
    x, stacks = x.astype(dtype), [matrix.data for matrix in matrices]
    if not all(matrix.is_plain for matrix in matrices):
        chosen, stacks = _widen_chosen(chosen, matrices, dtype)
    key = tuning_key(chosen.size, stacks[0], x.dtype)
    schedule = schedule or tuned_schedule(MatmulSchedule, *key, backend) or MatmulSchedule()
    kernel = partial(pallas.mix_experts, limit=limit, schedule=schedule)
    return run_on(backend, kernel, x, chosen, weights, stacks)


def _widen_chosen(
    chosen: Array, matrices: tuple[Weight, Weight, Weight], dtype: jnp.dtype
) -> tuple[Array, list[Array]]:
    """Plain stacks of only those experts that are chosen, and the choices among them."""
    experts = matrices[0].shape[0]
    used = jnp.unique(chosen, size=min(experts, chosen.size), fill_value=experts)
    places = jnp.where(chosen < experts, jnp.searchsorted(used, chosen), len(used))
    return places, [to_storage(x.pick(used).widened().astype(dtype)) for x in matrices]
