"""Experts on their routed tokens alone: sort by expert, then loop over tiles of rows.

`lax.ragged_dot` would be shorter, but on a CPU it multiplies every row by every expert.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ling_jax.kernels.activation import Activation
from ling_jax.kernels.dense.xla import project, project_int8
from ling_jax.kernels.experts.routing import route
from ling_jax.kernels.weight import Weight

MAX_TILE = 48


def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: tuple[Weight, Weight, Weight],
    activation: Activation,
    dtype: DTypeLike,
) -> Array:
    """Returns the weighted sum of each token's chosen experts, in float32.

    x is [tokens, embed]; `chosen` and `weights` are [tokens, k]; `matrices` are the stacked gate,
    up and down projections. An id equal to the number of experts chooses none.
    """
    experts = matrices[0].data.shape[0]
    routing = route(chosen, experts, min(MAX_TILE, 2 * -(-chosen.size // experts)))

    def multiply(rows: Array, matrix: Weight) -> Array:
        if matrix.format == "w8a8":
            return project_int8(rows, matrix)
        return project(rows, matrix.dequantised(), dtype)

    def run_tile(tile: Array, outputs: Array) -> Array:
        expert, rows = routing.tile_expert[tile], x[routing.tile_tokens[tile]]
        gate, up, down = (matrix.pick(expert) for matrix in matrices)
        hidden = activation(multiply(rows, gate), multiply(rows, up))
        return outputs.at[tile].set(multiply(hidden, down))

    # Any values will do. Given zeros, XLA would allocate every layer's at the start of the step.
    empty = jnp.broadcast_to(x[0].astype(jnp.float32), (*routing.tile_tokens.shape, x.shape[1]))
    return routing.combine(lax.fori_loop(0, routing.count, run_tile, empty), weights)
