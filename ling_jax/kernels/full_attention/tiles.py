"""Pads tokens to whole tiles."""

import jax.numpy as jnp
from jax import Array


def by_head(x: Array, tile: int, width: int | None = None) -> Array:
    """Maps [tokens, heads, d] to [heads, tokens, width], with zeros up to a multiple of `tile`."""
    tokens, _, channels = x.shape
    padding = (0, -tokens % tile), (0, 0), (0, (width or channels) - channels)
    return jnp.pad(x, padding).swapaxes(0, 1)
