"""The routed experts as one native call: sorting, both matmuls, SwiGLU and the weighted sum."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.kernels.library import call, matrix_operands
from ling_jax.kernels.weight import Weight


def takes(matrices: tuple[Weight, Weight, Weight]) -> bool:
    gate, up, _ = matrices
    are_native = all(matrix.in_panels and matrix.inputs.is_default for matrix in matrices)
    return are_native and gate.format == up.format


def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: tuple[Weight, Weight, Weight],
    limit: float | None,
    dtype: jnp.dtype,
) -> Array:
    """Computes what `xla.mix_experts` does."""
    arrays, attributes = matrix_operands(matrices, dtype)
    inputs = x.astype(jnp.float32), chosen.astype(jnp.int32), weights.astype(jnp.float32)
    most = np.float32(np.inf if limit is None else limit)
    return call("MixExperts", [x.shape], *inputs, *arrays, limit=most, **attributes)[0]
