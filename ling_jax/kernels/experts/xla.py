"""Experts on their routed tokens alone: sort by expert, then loop over tiles of rows.

`lax.ragged_dot` would be shorter, but on a CPU it multiplies every row by every expert.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ling_jax.kernels.experts.reference import swiglu
from ling_jax.kernels.matmul import project
from ling_jax.kernels.rows import enumerate_tiles
from ling_jax.kernels.weight import Weight, from_storage

MAX_TILE = 48


def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: tuple[Weight, Weight, Weight],
    limit: float | None,
    dtype: DTypeLike,
) -> Array:
    """The weighted sum of each token's chosen experts, in float32.

    x is [tokens, embed]; `chosen` and `weights` are [tokens, k]; `matrices` are the stacked gate,
    up and down projections. An id equal to the number of experts chooses none.
    """
    tokens, k = chosen.shape
    experts, pairs = matrices[0].data.shape[0], tokens * k
    size = min(MAX_TILE, 2 * -(-pairs // experts))
    order = jnp.argsort(chosen.reshape(-1))
    counts = jnp.zeros(experts, jnp.int32).at[chosen.reshape(-1)].add(1, mode="drop")
    starts = jnp.cumsum(counts) - counts
    count, tile_expert, tile_index = enumerate_tiles(
        -(-counts // size), pairs // size + min(experts, pairs)
    )
    sorted_x = x[jnp.pad(order // k, (0, size))]

    def run_tile(tile: Array, outputs: Array) -> Array:
        expert = tile_expert[tile]
        start = starts[expert] + tile_index[tile] * size
        gate, up, down = (from_storage(matrix.data[expert]) for matrix in matrices)
        rows = lax.dynamic_slice_in_dim(sorted_x, start, size)
        hidden = swiglu(project(rows, gate, dtype), project(rows, up, dtype), limit)
        # A tile's overhang is overwritten by the next expert's tiles.
        return lax.dynamic_update_slice_in_dim(outputs, project(hidden, down, dtype), start, 0)

    outputs = lax.fori_loop(0, count, run_tile, jnp.zeros(sorted_x.shape, jnp.float32))
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(pairs, dtype=order.dtype))
    weighted = outputs[rank.reshape(tokens, k)] * weights[..., None]
    return jnp.where(chosen[..., None] < experts, weighted, 0).sum(1)
