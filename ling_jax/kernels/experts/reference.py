"""Runs every expert on every token. It is differentiable, and only suits small models."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ling_jax.kernels.dense.xla import contract, project_int8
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
    gate, up, down = matrices
    share = (jax.nn.one_hot(chosen, gate.shape[0]) * weights[..., None]).sum(1)

    def expand(stack: Weight) -> Array:
        if stack.format == "w8a8":
            return jax.vmap(project_int8, in_axes=(None, 0), out_axes=1)(x, stack)
        return contract("td,emd->tem", x, stack.dequantised(), dtype)

    hidden = swiglu(expand(gate), expand(up), limit)
    if down.format == "w8a8":
        outputs = jax.vmap(project_int8, in_axes=(1, 0), out_axes=1)(hidden, down)
        return (outputs * share[..., None]).sum(1)
    return contract("tem,edm->td", hidden * share[..., None], down.dequantised(), dtype)
