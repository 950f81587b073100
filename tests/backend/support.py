import jax
import numpy as np
from jax.experimental import pallas as pl

import ascend_xla_backend as ascend


def as_kernel(function):
    """A function of whole arrays as one pallas_call."""

    def call(*arrays):
        def kernel(*refs):
            refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

        return pl.pallas_call(kernel, out_shape=jax.eval_shape(function, *arrays))(*arrays)

    return call


def emulated(function, *arrays):
    """The result in program order, once a random pipe order has given the same."""
    with ascend.emulate():
        plain = jax.jit(function)(*arrays)
    with ascend.emulate(shuffle=0):
        shuffled = jax.jit(function)(*arrays)
    for a, b in zip(jax.tree.leaves(plain), jax.tree.leaves(shuffled), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
    return jax.tree.map(np.asarray, plain)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
