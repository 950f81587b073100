"""The routed experts on any backend."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.activation import Activation
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense.schedule import MatmulSchedule, choose_schedule
from ling_jax.kernels.dispatch import Implementations, differentiated_as
from ling_jax.kernels.experts import cpu, pallas, reference, xla
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.weight import Weight

Matrices = tuple[Weight, Weight, Weight]  # the stacked gate, up and down projections


@partial(jax.jit, static_argnums=(4, 5, 6, 7))  # so that layers share one trace and lowering
def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: Matrices,
    activation: Activation,
    dtype: jnp.dtype,
    backend: Backend,
    schedule: MatmulSchedule | None = None,
) -> Array:
    """Computes `xla.mix_experts` on a backend."""
    run = _MIX_EXPERTS.on(backend, schedule)
    return run(x, chosen, weights, matrices, activation=activation, dtype=dtype)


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
    activation: Activation,
    dtype: jnp.dtype,
    backend: Backend,
    schedule: MatmulSchedule | None,
) -> Array:
    schedule = schedule or choose_schedule(chosen.size, matrices[0], jnp.dtype(dtype), backend)
    kernel = partial(
        pallas.mix_experts, activation=activation, dtype=dtype, schedule=schedule, backend=backend
    )
    return run_on(backend, kernel, x, chosen, weights, matrices)


_MIX_EXPERTS = Implementations(
    xla=differentiated_as(xla.mix_experts, reference.mix_experts),
    cpu=_mix_natively,
    pallas=_mix_with_pallas,
)
