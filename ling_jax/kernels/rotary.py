"""The rotation of rotary position embedding (RoPE) on any backend."""

import jax.numpy as jnp
from einops import rearrange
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
    channels = "(pair member)" if interleaved else "(member pair)"
    first, second = rearrange(x, f"t head {channels} -> member t head pair", member=2)
    rotated = jnp.stack([first * cos - second * sin, second * cos + first * sin])
    return rearrange(rotated, f"member t head pair -> t head {channels}")


def _rotate_natively(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """XLA would fuse the sines into the rotation, and so compute them for every head and layer."""
    rotated: Array
    [rotated] = call("Rotate", [x.shape], x.astype(jnp.float32), cos, sin, interleaved=interleaved)
    return rotated


_ROTATE = Implementations(xla=_rotate_with_xla, cpu=_rotate_natively, pallas=None)
