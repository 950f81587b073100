"""A dense product on any backend."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense import pallas, xla
from ling_jax.kernels.dense.schedule import MatmulSchedule, tuning_key
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.tuned import tuned_schedule
from ling_jax.kernels.weight import Weight, from_storage


@partial(jax.jit, static_argnums=(2, 3, 4))  # so that layers share one trace and lowering
def project(
    x: Array,
    weight: Weight,
    dtype: jnp.dtype,
    backend: Backend,
    schedule: MatmulSchedule | None = None,
) -> Array:
    """[tokens, in] to float32 [tokens, out], with operands of `dtype`."""
    if backend == "xla":
        return xla.project(x, from_storage(weight.data), dtype)
    x = x.astype(dtype)
    key = tuning_key(len(x), weight.data, x.dtype)
    schedule = schedule or tuned_schedule(MatmulSchedule, *key, backend) or MatmulSchedule()
    kernel = partial(pallas.project, schedule=schedule)
    return run_on(backend, kernel, x, weight.data)
