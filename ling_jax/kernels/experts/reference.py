"""Runs every expert on every token. It is differentiable, and only suits small models."""

import jax
from jax import Array
from jax.typing import DTypeLike

from ling_jax.kernels.activation import Activation
from ling_jax.kernels.dense.xla import contract, project_int8
from ling_jax.kernels.weight import Weight


def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: tuple[Weight, Weight, Weight],
    activation: Activation,
    dtype: DTypeLike,
) -> Array:
    """Computes what `xla.mix_experts` does."""
    gate, up, down = matrices
    share = (jax.nn.one_hot(chosen, gate.shape[0]) * weights[..., None]).sum(1)

    def expand(stack: Weight) -> Array:
        if stack.format == "w8a8":
            return jax.vmap(project_int8, in_axes=(None, 0), out_axes=1)(x, stack)
        return contract("td,emd->tem", x, stack.dequantised(), dtype)

    hidden = activation(expand(gate), expand(up))
    if down.format == "w8a8":
        outputs = jax.vmap(project_int8, in_axes=(1, 0), out_axes=1)(hidden, down)
        return (outputs * share[..., None]).sum(1)
    return contract("tem,edm->td", hidden * share[..., None], down.dequantised(), dtype)
