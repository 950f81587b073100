"""The routed experts as one native call: sorting, the matmuls, the activation and the sum."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.kernels.activation import Activation, Situ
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
    activation: Activation,
    dtype: jnp.dtype,
) -> Array:
    """Computes what `xla.mix_experts` does."""
    arrays, attributes = matrix_operands(matrices, dtype)
    inputs = x.astype(jnp.float32), chosen.astype(jnp.int32), weights.astype(jnp.float32)
    attributes |= _activation_attributes(activation)
    return call("MixExperts", [x.shape], *inputs, *arrays, **attributes)[0]


def _activation_attributes(activation: Activation) -> dict[str, bool | np.float32]:
    """Describes an activation to the native kernel, for which an infinite cap is no cap."""
    caps: tuple[float | None, float | None]
    if isinstance(activation, Situ):
        caps = activation.gate_cap, activation.up_cap
    else:
        caps = activation.limit, activation.limit
    gate_cap, up_cap = (np.float32(np.inf if cap is None else cap) for cap in caps)
    return {"is_situ": isinstance(activation, Situ), "gate_cap": gate_cap, "up_cap": up_cap}
