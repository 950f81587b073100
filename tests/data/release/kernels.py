"""The kernels that the recorded commands were given."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl


def double(x, rows=8):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    grid = (x.shape[0] // rows,)
    return pl.pallas_call(kernel, out, grid=grid, in_specs=[block], out_specs=block)(x)


def reference(x):
    return x * 2


def softmax_layer(x, weight):
    def kernel(x_ref, weight_ref, out_ref):
        scores = jnp.dot(x_ref[...], weight_ref[...], preferred_element_type=jnp.float32)
        out_ref[...] = jax.nn.softmax(scores)

    out = jax.ShapeDtypeStruct((x.shape[0], weight.shape[1]), jnp.float32)
    return pl.pallas_call(kernel, out)(x, weight)
