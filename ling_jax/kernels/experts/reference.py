"""Runs every expert on every token. It is differentiable, and only suits small models."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ling_jax.kernels.dense.xla import contract
from ling_jax.kernels.weight import Weight


def swiglu(gate: Array, up: Array, limit: float | None) -> Array:
    """Returns silu(gate) * up. The limit caps the first from above, and `up` on both sides."""
    gate = jax.nn.silu(gate)
    if limit is None:
        return gate * up
    return jnp.minimum(gate, limit) * jnp.clip(up, -limit, limit)


def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: tuple[Weight, Weight, Weight],
    limit: float | None,
    dtype: DTypeLike,
) -> Array:
    """Computes what `xla.mix_experts` does."""
    gate, up, down = (matrix.dequantised() for matrix in matrices)
    share = (jax.nn.one_hot(chosen, gate.shape[0]) * weights[..., None]).sum(1)
    hidden = swiglu(
        contract("td,emd->tem", x, gate, dtype), contract("td,emd->tem", x, up, dtype), limit
    )
    return contract("tem,edm->td", hidden * share[..., None], down, dtype)
