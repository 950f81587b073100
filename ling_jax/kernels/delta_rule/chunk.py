"""KDA over one chunk of one head, as matrix products. The Pallas and XLA forms both run this.

With G the running sum of the log decay, S the state before the chunk and q scaled by 1/sqrt(d):

    L[i, j] = beta_i * sum_d k_id k_jd exp(G_id - G_jd)     for j < i
    A[i, j] =          sum_d q_id k_jd exp(G_id - G_jd)     for j <= i
    U = (I + L)^-1 (beta V - (beta K exp G) S)              what each token writes
    O = (Q exp G) S + A U
    S = diag(exp G_last) S + (K exp(G_last - G))^T U

Most of the work does not involve S. `factorise` does that part, and `advance` the rest.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ling_jax.kernels.pallas import dot


class Factors(NamedTuple):
    """What one chunk needs in order to advance a state. All but `decay` are matmul operands."""

    values: Array  # [chunk, value] beta V
    recall: Array  # [chunk, key] -beta K exp G
    queries: Array  # [chunk, key] Q exp G
    keys: Array  # [chunk, key] K exp(G_last - G)
    inverse: Array  # [chunk, chunk] (I + L)^-1
    attention: Array  # [chunk, chunk] A
    decay: Array  # [1, key] exp G_last


def operand_type(q: Array) -> DTypeLike:
    """Returns the matmuls' type. float16 has too few exponent bits for the decay factors."""
    return jnp.bfloat16 if q.dtype == jnp.bfloat16 else jnp.float32


def factorise(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    real: Array,
    *,
    band: int,
    lowest_gate: float,
) -> Factors:
    """Factorises a chunk. q, k and g are [chunk, key]; `beta` and `real` are [chunk, 1].

    Tokens that are not `real` may hold anything: they neither decay the state nor write to it.
    """
    dtype, (size, key_width) = operand_type(q), q.shape
    q, k, v, g, beta = (jnp.where(real, x, 0).astype(jnp.float32) for x in (q, k, v, g, beta))
    g = jnp.where(g < lowest_gate, jnp.nan, g)  # a broken promise must not look like an answer
    q *= key_width**-0.5
    row, column = _coordinates(size)

    running = dot((column <= row).astype(jnp.float32), g, jnp.float32)
    query_scores, key_scores = _decayed_scores(q, k, running, band, dtype)
    inverse = _invert_identity_minus((-beta * key_scores).astype(dtype))
    decay, total = jnp.exp(running), running[size - 1 :]
    return Factors(
        values=(beta * v).astype(dtype),
        recall=(k * decay * -beta).astype(dtype),
        queries=(q * decay).astype(dtype),
        keys=(k * jnp.exp(total - running)).astype(dtype),
        inverse=inverse,
        attention=jnp.where(column <= row, query_scores.astype(dtype), 0),
        decay=jnp.exp(total),
    )


def advance(state: Array, chunk: Factors) -> tuple[Array, Array]:
    """Returns the new state [key, value] and the output [chunk, value], both float32."""
    dtype = chunk.keys.dtype
    before = state.astype(dtype)
    errors = _summand(chunk.values) + dot(chunk.recall, before, dtype)
    written = dot(chunk.inverse, errors, dtype).astype(dtype)
    update = dot(chunk.keys, written, dtype, contracted=(0, 0))
    output = dot(chunk.queries, before, dtype) + dot(chunk.attention, written, dtype)
    return state * chunk.decay.T + update, output


def _coordinates(size: int) -> tuple[Array, Array]:
    row, column = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1))
    return row, column


def _summand(x: Array) -> Array:
    """Returns `x` as float32, to be added to a product.

    As a product itself it is summed in the matmul unit, where 16-bit chains can then stay.
    """
    if x.dtype == jnp.float32:
        return x
    return dot(jnp.equal(*_coordinates(x.shape[0])).astype(jnp.float32), x, x.dtype)


def _decayed_scores(
    q: Array, k: Array, running: Array, band: int, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Returns sum_d x_id k_jd exp(G_id - G_jd) for x = q and x = k, meaningful for j <= i.

    The exponent is split at each band's first row. Neither factor can then overflow, and no
    output depends on a later token, even in its rounding.
    """
    size, query_bands, key_bands = len(k), [], []
    for start in range(0, size, band):
        end = start + band
        anchor = running[start : start + 1]
        decay = jnp.exp(running[start:end] - anchor)
        left = jnp.concatenate([q[start:end] * decay, k[start:end] * decay])
        right = k[:end] * jnp.exp(anchor - running[:end])
        scores = dot(left, right, dtype, contracted=(1, 1))
        if end < size:
            scores = jnp.concatenate([scores, jnp.zeros((2 * band, size - end), jnp.float32)], 1)
        query_bands.append(scores[:band])
        key_bands.append(scores[band:])
    return jnp.concatenate(query_bands), jnp.concatenate(key_bands)


def _invert_identity_minus(matrix: Array) -> Array:
    """Returns (I - N)^-1, where N is the part of `matrix` below the diagonal.

    Each round joins neighbouring diagonal blocks. Unlike repeated squaring, it forms nothing
    larger than the inverse itself, so it stays accurate when keys repeat.
    """
    (row, column), dtype = _coordinates(matrix.shape[0]), matrix.dtype

    def joins(width: int) -> Array:
        return (column < row) & ((row ^ column) >= width) & ((row ^ column) < 2 * width)

    inverse = jnp.where(joins(1), matrix, (row == column).astype(jnp.float32).astype(dtype))
    for level in range(1, matrix.shape[0].bit_length() - 1):
        reached = dot(inverse, jnp.where(joins(2**level), matrix, 0), dtype)
        inverse = (_summand(inverse) + dot(reached, inverse, dtype)).astype(dtype)
    return inverse
