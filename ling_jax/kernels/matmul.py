"""Dense products and table look-ups in plain JAX."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ling_jax.kernels.weight import Weight, from_storage


def contract(equation: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """An einsum with operands of `dtype` and a float32 result, at full precision on any device."""
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=jnp.float32)


def project(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    """[tokens, in] times [out, in] transposed, as float32."""
    tokens = x.shape[0]
    if tokens == 1 and dtype == jnp.bfloat16:
        # For a single row XLA's CPU compiler would copy the matrix to float32 first.
        pair = lax.optimization_barrier(jnp.pad(x.astype(dtype), ((0, 1), (0, 0))))
        product: Array = lax.optimization_barrier(contract("ti,oi->to", pair, matrix, dtype))
        return product[:1]
    return contract("ti,oi->to", x, matrix, dtype)


def lookup(token_ids: Array, table: Weight) -> Array:
    return from_storage(table.data[token_ids]).astype(jnp.float32)
