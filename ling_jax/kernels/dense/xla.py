"""Dense products in plain JAX."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def contract(equation: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """Computes an einsum of `dtype` operands into float32, at full precision on any device."""
    a, b = a.astype(dtype), b.astype(dtype)
    if a.dtype == jnp.float32:
        return _einsum(equation, a, b)

    def in_float32(a: Array, b: Array) -> Array:
        # XLA's CPU runtime has bfloat16 products for only some layouts. This gives the same sums.
        return _einsum(equation, _round_to_bfloat16(a), _round_to_bfloat16(b))

    return lax.platform_dependent(a, b, cpu=in_float32, default=partial(_einsum, equation))


def _einsum(equation: str, a: Array, b: Array) -> Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=jnp.float32)


def project(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    """Multiplies [tokens, in] by [out, in] transposed, into float32."""
    if dtype == jnp.float32 and matrix.dtype == jnp.bfloat16:
        return _project_in_thirds(x.astype(dtype), matrix)
    tokens, x, matrix = x.shape[0], x.astype(dtype), matrix.astype(dtype)
    if tokens == 1 and dtype == jnp.bfloat16:
        # For a single row XLA's CPU compiler would copy the matrix to float32 first.
        pair = lax.optimization_barrier(jnp.pad(x, ((0, 1), (0, 0))))
        return lax.optimization_barrier(_einsum("ti,oi->to", pair, matrix))[:1]
    return _einsum("ti,oi->to", x, matrix)


def _project_in_thirds(x: Array, matrix: Array) -> Array:
    """Splits x exactly into three bfloat16 parts, so the matrix need not be made float32."""
    high = _round_to_bfloat16(x)
    middle = _round_to_bfloat16(x - high)
    parts = jnp.concatenate([x - high - middle, middle, high]).astype(jnp.bfloat16)
    return sum(jnp.split(_einsum("ti,oi->to", parts, matrix), 3), jnp.float32(0))


def _round_to_bfloat16(x: Array) -> Array:
    """Rounds to bfloat16 but returns float32. XLA would drop a conversion there and back."""
    return lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
