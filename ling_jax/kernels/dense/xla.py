"""Dense products in plain JAX."""

import math
from functools import partial

import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax
from jax.typing import DTypeLike

from ling_jax.kernels.dense.operands import quantise_blocks
from ling_jax.kernels.dispatch import differentiated_as
from ling_jax.kernels.weight import PANEL, Weight, from_storage

MAX_DEQUANTISED_ROWS = 1024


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


def project_weight(x: Array, weight: Weight, dtype: DTypeLike) -> Array:
    """Computes `project` with a matrix in any format."""
    if weight.is_plain:
        return project(x, from_storage(weight.data), dtype)
    if weight.format == "w8a8":
        return project_int8(x, weight)
    return _project_by_tiles(x, weight, dtype)


def _project_by_tiles(x: Array, weight: Weight, dtype: DTypeLike) -> Array:
    """Dequantises and multiplies a tile of rows at a time.

    The tiles are a loop, or XLA would dequantise every layer's matrices at the start of a step.
    """

    def multiply_rows(first: Array | int, count: int) -> Array:
        return project(x, weight.rows(first, count).dequantised().astype(dtype), dtype)

    outputs = weight.shape[0]
    unit = math.lcm(PANEL, weight.block[0])
    size = max(unit, min(MAX_DEQUANTISED_ROWS, outputs // 2) // unit * unit)
    whole, rest = divmod(outputs, size)
    parts = [multiply_rows(whole * size, rest)] if rest else []
    if whole:
        tiles = lax.map(lambda tile: multiply_rows(tile * size, size), jnp.arange(whole))
        parts.insert(0, rearrange(tiles, "tile t out -> t (tile out)"))
    return jnp.concatenate(parts, axis=1)


def _project_int8(x: Array, weight: Weight) -> Array:
    """Sums integers exactly within each block of inputs, and scales each block's sums."""
    weight = weight.out_of_panels()
    quantised = quantise_blocks(x, weight)
    matrix = lax.bitcast_convert_type(weight.data, jnp.int8)
    blocks = rearrange(matrix, "o (block i) -> o block i", i=weight.block[1])
    sums = jnp.einsum("tbi,obi->tbo", quantised.values, blocks, preferred_element_type=jnp.int32)
    if quantised.zero_point is not None:
        sums -= quantised.zero_point * weight.inputs.row_sums.T
    return (sums.astype(jnp.float32) * weight.scales.T * quantised.scale).sum(1)


# Rounding has no useful derivative, so gradients pass straight through it.
project_int8 = differentiated_as(
    _project_int8, lambda x, weight: project(x, weight.dequantised(), jnp.float32)
)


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
