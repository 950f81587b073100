"""Linear attention on the native kernel, which takes a token at a time even in prefill."""

import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.library import call, row_table
from ling_jax.kernels.rows import Rows


def recur(inputs: Inputs, pool: Array, rows: Rows) -> tuple[Array, Array]:
    """Computes what `xla.recur` does, for the delta rules."""
    inputs = inputs.ungrouped()
    inputs = inputs._replace(g=jnp.broadcast_to(inputs.g, inputs.k.shape))
    v, arrays = inputs.v, [*(x.astype(jnp.float32) for x in inputs.arrays()), row_table(rows), pool]
    output, pool = call("Kda", (v.shape, pool.shape), *arrays, in_place={len(arrays) - 1: 1})
    return output.astype(v.dtype), pool
