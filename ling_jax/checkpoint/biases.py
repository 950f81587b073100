"""Gives a model the biases that smoothing added to its checkpoint, of which no config tells.

ModelSlim's outlier suppression shifts a norm's output, and each matrix that reads it shifts back.
"""

from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx

from ling_jax.checkpoint.names import parameters
from ling_jax.checkpoint.stored import StoredTensor, Tensors
from ling_jax.checkpoint.weights import stored_names
from ling_jax.errors import LingError
from ling_jax.models.abstract import with_config
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.basic import Linear, RMSNorm
from ling_jax.modules.parameters import ZEROS


def adopt_biases(model: CausalLM, tensors: Tensors) -> dict[str, StoredTensor]:
    """Adds each stored bias to an abstract model. Returns the tensors, less any bias of zeros."""
    found = dict(tensors)
    nodes = {tuple(map(str, path)): node for path, node in nnx.iter_graph(model)}
    for parameter in parameters(model):
        module = nodes[parameter.path[:-1]]
        if getattr(module, "bias", None) is not None:
            continue
        for name in stored_names(parameter, tensors):
            bias = found.get(name.removesuffix(".weight") + ".bias")
            if not bias:
                continue
            if not bias.read_flat().any():
                del found[bias.name]
            elif isinstance(module, Linear | RMSNorm) and _would_add_bias(module):
                shape = cast(jax.Array, jax.ShapeDtypeStruct(parameter.shape[:1], jnp.float32))
                bias_parameter = nnx.Param(shape, axes=parameter.axes[:1], initialiser=ZEROS)
                module.bias = nnx.data(bias_parameter)
            else:
                raise LingError(
                    f"{bias.where} is not zero, but that layer cannot take a bias. Quantise the "
                    "model again with symmetric outlier suppression, which adds none."
                )
    return found


def _would_add_bias(module: Linear | RMSNorm) -> bool:
    """Other modules read some matrices themselves: a shared expert's last, and MLA's absorbed."""
    if isinstance(module, RMSNorm):
        return True
    return bool(module.weight.usage.multiplied and module.in_axis != "mlp")


def has_added_biases(model: CausalLM) -> bool:
    """Returns whether a model has biases that its config does not give it."""
    own = {parameter.path for parameter in parameters(with_config(model, model.config))}
    return any(x.path[-1] == "bias" and x.path not in own for x in parameters(model))
