"""Rotary position embedding over adjacent pairs of channels, with YaRN."""

import math

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array

from ling_jax.config import Config, Yarn


def rotate(x: Array, positions: Array, config: Config) -> Array:
    """Turns x [tokens, heads, rotary] by each token's position."""
    angle = positions.astype(jnp.float32)[:, None, None] * _frequencies(config)
    cos, sin = (f(angle) * _amplitude(config.yarn) for f in (jnp.cos, jnp.sin))
    even, odd = rearrange(x, "t head (pair member) -> member t head pair", member=2)
    turned = jnp.stack([even * cos - odd * sin, odd * cos + even * sin])
    return rearrange(turned, "member t head pair -> t head (pair member)")


def score_scale(config: Config) -> float:
    scale = 1 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
    if config.yarn and config.yarn.mscale_all_dim:
        scale *= _mscale(config.yarn, config.yarn.mscale_all_dim) ** 2
    return scale


def _frequencies(config: Config) -> np.ndarray:
    width, theta, yarn = config.qk_rope_head_dim, config.rope_theta, config.yarn
    pair = np.arange(width // 2)
    frequencies = theta ** (-2 * pair / width)
    if yarn:
        # The pairs that turn `beta_fast` and `beta_slow` times over the original context.
        fast, slow = (
            width
            * math.log(yarn.original_max_position_embeddings / (2 * math.pi * turns))
            / (2 * math.log(theta))
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
        ramp = np.clip((pair - low) / max(high - low, 1e-3), 0, 1)
        frequencies = frequencies * (1 - ramp + ramp / yarn.factor)
    return np.asarray(frequencies, np.float32)


def _amplitude(yarn: Yarn | None) -> float:
    if yarn is None:
        return 1.0
    if yarn.attention_factor:
        return yarn.attention_factor
    if yarn.mscale and yarn.mscale_all_dim:
        return _mscale(yarn, yarn.mscale) / _mscale(yarn, yarn.mscale_all_dim)
    return _mscale(yarn, 1.0)


def _mscale(yarn: Yarn, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(yarn.factor)
