"""Sparse attention's definitions, for one token at a time."""

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.attention.softmax import NO_PEAK
from ling_jax.kernels.dense.xla import contract


def index_scores(q: Array, weights: Array, keys: Array) -> Array:
    """Scores each of keys [keys, width], given q [heads, width] and weights [heads]."""
    return (weights[:, None] * jax.nn.relu(contract("hd,sd->hs", q, keys, q.dtype))).sum(0)


def top_k(scores: Array, k: int) -> Array:
    return jnp.sort(jnp.argsort(-scores, stable=True)[:k])


def attend(q: Array, latents: Array, count: Array, rank: int, scale: float) -> tuple[Array, Array]:
    """Returns the output and log-sum-exp of q [heads, width] over the first `count` latents."""
    is_real = jnp.arange(len(latents)) < count
    latents = jnp.where(is_real[:, None], latents, 0)  # a zero weight would not hide a NaN
    scores = jnp.where(is_real, contract("hw,sw->hs", q, latents, q.dtype) * scale, NO_PEAK)
    output = contract("hs,sc->hc", jax.nn.softmax(scores), latents[:, :rank], q.dtype)
    return output, jax.nn.logsumexp(scores, axis=1)
