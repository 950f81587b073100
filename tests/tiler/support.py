from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ascend_xla_backend as ascend


class Integers(NamedTuple):
    shape: tuple[int, ...]
    low: int
    high: int


def arrays(*shapes, dtype=jnp.float32):
    random = np.random.default_rng(0)
    return [
        jnp.asarray(random.integers(x.low, x.high, x.shape), jnp.int32)
        if isinstance(x, Integers)
        else jnp.asarray(random.standard_normal(x), dtype)
        for x in shapes
    ]


def small_blocks(tiled, arguments, size, buffers=2):
    """A schedule that cuts every axis that it can, so that small arrays meet loops and tails."""
    default = tiled.space(*arguments)[0]["schedule"]
    return tuple((*[size] * (len(choice) - 1), buffers) for choice in default)


def assert_matches(function, arguments, block=None, tolerance=2e-5, **options):
    """The tiled function, in a random pipe order, against XLA. Gives the tiled function."""
    tiled = ascend.tile(function, **options)
    schedule = block and small_blocks(tiled, arguments, block)
    with ascend.emulate(shuffle=0):
        actual = tiled(*arguments, schedule=schedule)
    expected = jax.jit(function)(*arguments)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
    return tiled
