"""KDA over one chunk of one head, as matrix products. The Pallas and XLA forms both run this.

With G the running sum of the log decay and S the state before the chunk:

    L[i, j] = beta_i * sum_d k_id k_jd exp(G_id - G_jd)     for j < i
    A[i, j] =          sum_d q_id k_jd exp(G_id - G_jd)     for j <= i
    U = (I + L)^-1 beta (V - (K exp G) S)                   what each token writes
    O = ((Q exp G) S + A U) / sqrt(d)
    S = diag(exp G_last) S + (K exp(G_last - G))^T U
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ling_jax.kernels.pallas import dot


def kda_chunk(
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    real: Array,
    *,
    band: int,
    lowest_gate: float,
) -> tuple[Array, Array]:
    """Returns the new state [key, value] and the output [chunk, value], both float32.

    q, k and g are [chunk, key]; `beta` and `real` are [chunk, 1]. Tokens that are not `real` may
    hold anything: they neither decay the state nor write to it.
    """
    # float16 has too few exponent bits for the decay factors.
    dtype = jnp.bfloat16 if q.dtype == jnp.bfloat16 else jnp.float32
    size, key_width = q.shape
    q, k, v, g, beta = (jnp.where(real, x.astype(jnp.float32), 0.0) for x in (q, k, v, g, beta))
    g = jnp.where(g < lowest_gate, jnp.nan, g)  # a broken promise must not look like an answer
    row, column = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1))

    running = dot((column <= row).astype(jnp.float32), g, jnp.float32)
    query_scores, key_scores = _decayed_scores(q, k, running, band, dtype)
    inverse = _invert_unit_lower(beta * key_scores, row, column, dtype)

    decay, total = jnp.exp(running), running[size - 1 :]
    written = dot(inverse, beta * (v - dot(k * decay, state, dtype)), dtype)
    attention = jnp.where(column <= row, query_scores, 0.0)
    output = dot(q * decay, state, dtype) + dot(attention, written, dtype)
    update = dot(k * jnp.exp(total - running), written, dtype, contracted=(0, 0))
    return state * jnp.exp(total).T + update, output * key_width**-0.5


def _decayed_scores(
    q: Array, k: Array, running: Array, band: int, dtype: DTypeLike
) -> tuple[Array, Array]:
    """sum_d x_id k_jd exp(G_id - G_jd) for x = q and x = k. Only j <= i is meaningful.

    The exponent is split at each band's first row. Neither factor can then overflow, and no
    output depends on a later token, even in its rounding.
    """
    size, key_width = k.shape
    query_bands, key_bands = [], []
    for start in range(0, size, band):
        end = start + band
        anchor = running[start : start + 1]
        decay = jnp.exp(running[start:end] - anchor)
        left = jnp.concatenate([q[start:end] * decay, k[start:end] * decay])
        right = k[:end] * jnp.exp(anchor - running[:end])
        if end < size:
            right = jnp.concatenate([right, jnp.zeros((size - end, key_width), jnp.float32)])
        scores = dot(left, right, dtype, contracted=(1, 1))
        query_bands.append(scores[:band])
        key_bands.append(scores[band:])
    return jnp.concatenate(query_bands), jnp.concatenate(key_bands)


def _invert_unit_lower(matrix: Array, row: Array, column: Array, dtype: DTypeLike) -> Array:
    """(I + L)^-1, where L is the part of `matrix` below the diagonal.

    Each round joins neighbouring diagonal blocks. Unlike repeated squaring, it forms nothing
    larger than the inverse itself, so it stays accurate when keys repeat.
    """

    def between_blocks(width: int) -> Array:
        joins = (column < row) & ((row ^ column) >= width) & ((row ^ column) < 2 * width)
        return jnp.where(joins, matrix, 0.0)

    inverse = (row == column).astype(jnp.float32) - between_blocks(1)
    for level in range(1, matrix.shape[0].bit_length() - 1):
        inverse -= dot(dot(inverse, between_blocks(2**level), dtype), inverse, dtype)
    return inverse
