"""The rotation of rotary position embedding (RoPE) on any backend."""

import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dispatch import Implementations
from ling_jax.kernels.library import call


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool, backend: Backend) -> Array:
    """Rotates the pairs of channels in x [tokens, heads, width] by angles [tokens, width / 2].

    If `interleaved`, pairs are adjacent channels. Otherwise channel j pairs with j + width / 2.
    """
    return _ROTATE.on(backend)(x, cos, sin, interleaved)


def _rotate_with_xla(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    cos, sin = cos[:, None], sin[:, None]
    if not interleaved:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    # A vector unit shifts a whole row far sooner than it picks out every other channel.
    is_first = jnp.arange(x.shape[-1]) % 2 == 0
    partner = jnp.where(is_first, -jnp.roll(x, -1, axis=-1), jnp.roll(x, 1, axis=-1))
    return x * cos.repeat(2, axis=-1) + partner * sin.repeat(2, axis=-1)


def _rotate_natively(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """XLA would fuse the sines into the rotation, and so compute them for every head and layer."""
    rotated: Array
    [rotated] = call("Rotate", [x.shape], x.astype(jnp.float32), cos, sin, interleaved=interleaved)
    return rotated


_ROTATE = Implementations(xla=_rotate_with_xla, cpu=_rotate_natively, pallas=None)
