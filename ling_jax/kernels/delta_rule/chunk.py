"""Linear attention over one chunk of one head, as matrix products. Pallas and XLA both run this.

With G the running sum of the log decay, S the state before the chunk and q scaled by 1/sqrt(d):

    L[i, j] = beta_i * sum_d k_id k_jd exp(G_id - G_jd)     for j < i
    A[i, j] =          sum_d q_id k_jd exp(G_id - G_jd)     for j <= i
    U = (I + L)^-1 (beta V - (beta K exp G) S)              what each token writes
    O = (Q exp G) S + A U
    S = diag(exp G_last) S + (K exp(G_last - G))^T U

Without the delta rule there is no beta, and U is V.
Most of the work does not involve S. `factorise` does that part, and `advance` the rest.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ling_jax.kernels.delta_rule.decay import (
    BoundedDecay,
    Decay,
    ScalarDecay,
    UnboundedDecay,
    coordinates,
    joins,
)
from ling_jax.kernels.pallas import dot


class Factors(NamedTuple):
    """What one chunk needs in order to advance a state. All but `decay` are matmul operands.

    Only the delta rule has `recall` and `inverse`.
    """

    values: Array  # [chunk, value] beta V
    recall: Array | None  # [chunk, key] -beta K exp G
    queries: Array  # [chunk, key] Q exp G
    keys: Array  # [chunk, key] K exp(G_last - G)
    inverse: Array | None  # [chunk, chunk] (I + L)^-1
    attention: Array  # [chunk, chunk] A
    decay: Array  # [1, key or 1] exp G_last


def operand_type(q: Array) -> DTypeLike:
    """Returns the matmuls' type. float16 has too few exponent bits for the decay factors."""
    return jnp.bfloat16 if q.dtype == jnp.bfloat16 else jnp.float32


def factorise(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array | None,
    real: Array,
    *,
    band: int,
    lowest_gate: float,
) -> Factors:
    """Factorises a chunk. q and k are [chunk, key], g is that or [chunk, 1], as are the others.

    Tokens that are not `real` may hold anything: they neither decay the state nor write to it.
    A `band` of 1 is exact for any gate, and so is a scalar gate.
    """
    dtype, (size, key_width) = operand_type(q), q.shape

    def masked(x: Array) -> Array:
        return jnp.where(real, x, 0).astype(jnp.float32)

    q, k, v, g = map(masked, (q, k, v, g))
    beta = None if beta is None else masked(beta)
    if band > 1:
        g = jnp.where(g < lowest_gate, jnp.nan, g)  # a broken promise must not look like an answer
    q *= key_width**-0.5
    row, column = coordinates(size)

    decay = _decay_of(g, band)
    scores = decay.scores([q] if beta is None else [q, k], k, dtype)
    inverse = None if beta is None else _invert_identity_minus((-beta * scores[1]).astype(dtype))
    since_start, total = decay.since_start()
    return Factors(
        values=(v if beta is None else beta * v).astype(dtype),
        recall=None if beta is None else (k * since_start * -beta).astype(dtype),
        queries=(q * since_start).astype(dtype),
        keys=(k * decay.until_end(total)).astype(dtype),
        inverse=inverse,
        attention=jnp.where(column <= row, scores[0].astype(dtype), 0),
        decay=jnp.exp(total),
    )


def advance(state: Array, chunk: Factors) -> tuple[Array, Array]:
    """Returns the new state [key, value] and the output [chunk, value], both float32."""
    dtype = chunk.keys.dtype
    before = state.astype(dtype)
    written = chunk.values
    if chunk.recall is not None and chunk.inverse is not None:
        errors = _summand(chunk.values) + dot(chunk.recall, before, dtype)
        written = dot(chunk.inverse, errors, dtype).astype(dtype)
    update = dot(chunk.keys, written, dtype, contracted=(0, 0))
    output = dot(chunk.queries, before, dtype) + dot(chunk.attention, written, dtype)
    return state * chunk.decay.T + update, output


def _decay_of(g: Array, band: int) -> Decay:
    if g.shape[1] == 1:
        return ScalarDecay(g)
    return UnboundedDecay(g) if band == 1 else BoundedDecay(g, band)


def _summand(x: Array) -> Array:
    """Returns `x` as float32, to be added to a product.

    As a product itself it is summed in the matmul unit, where 16-bit chains can then stay.
    """
    if x.dtype == jnp.float32:
        return x
    return dot(jnp.equal(*coordinates(x.shape[0])).astype(jnp.float32), x, x.dtype)


def _invert_identity_minus(matrix: Array) -> Array:
    """Returns (I - N)^-1, where N is the part of `matrix` below the diagonal.

    Each round joins neighbouring diagonal blocks. Unlike repeated squaring, it forms nothing
    larger than the inverse itself, so it stays accurate when keys repeat.
    """
    (row, column), dtype = coordinates(matrix.shape[0]), matrix.dtype
    pairs = joins(row, column, 1)
    inverse = jnp.where(pairs, matrix, (row == column).astype(jnp.float32).astype(dtype))
    for level in range(1, matrix.shape[0].bit_length() - 1):
        reached = dot(inverse, jnp.where(joins(row, column, 2**level), matrix, 0), dtype)
        inverse = (_summand(inverse) + dot(reached, inverse, dtype)).astype(dtype)
    return inverse
