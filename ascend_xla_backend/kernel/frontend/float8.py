"""Conversions between float32 and the 8-bit floats, which the chip stores but cannot compute with.

A value's code is its byte, as an int32 from 0 to 255. Both directions give XLA's results.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ascend_xla_backend.kernel.frontend.float_bits import (
    BIAS,
    EXPONENT_MASK,
    MANTISSA_BITS,
    from_bits,
    to_bits,
)

# These have infinities, and NaNs above them.
_IEEE = tuple(map(np.dtype, (jnp.float8_e5m2, jnp.float8_e4m3, jnp.float8_e3m4)))
# These have one NaN, in the place of -0.
_UNSIGNED_ZERO = tuple(
    map(np.dtype, (jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz, jnp.float8_e4m3b11fnuz))
)
_POWERS_OF_TWO = np.dtype(jnp.float8_e8m0fnu)  # float32's exponent, and nothing else
FLOAT8 = (np.dtype(jnp.float8_e4m3fn), *_IEEE, *_UNSIGNED_ZERO, _POWERS_OF_TWO)

_NAN = 0x7FC00000
_HALF = 1 << (MANTISSA_BITS - 1)  # also the bits of 2^-127


def _first_too_large(dtype: DTypeLike) -> float:
    """What the code after the largest value's would stand for, if it were a number."""
    info = jnp.finfo(dtype)
    return float(info.max) + 2.0 ** (info.maxexp - 1 - info.nmant)


def to_float32(codes: Array, dtype: DTypeLike) -> Array:
    """The values that `codes` stand for in `dtype`."""
    if dtype == _POWERS_OF_TWO:
        return from_bits(jnp.where(codes == 255, _NAN, jnp.maximum(codes << MANTISSA_BITS, _HALF)))
    info = jnp.finfo(dtype)
    fields = (codes & 0x7F) << (MANTISSA_BITS - info.nmant)
    normal = from_bits(fields + ((BIAS + info.minexp - 1) << MANTISSA_BITS))
    # The second is a subnormal's value. It is the smaller for subnormals alone.
    size = jnp.minimum(normal, normal * 2 - 2.0**info.minexp)
    limit = _first_too_large(dtype)
    if dtype in _IEEE:
        size = jnp.where(size < limit, size, jnp.where(size == limit, jnp.inf, jnp.nan))
    elif dtype not in _UNSIGNED_ZERO:
        size = jnp.where(size < limit, size, jnp.nan)
    value = from_bits(to_bits(size) | ((codes & 0x80) << 24))
    return jnp.where(codes == 0x80, jnp.nan, value) if dtype in _UNSIGNED_ZERO else value


def from_float32(x: Array, dtype: DTypeLike) -> Array:
    """The codes of the values of `dtype` that are nearest to `x`. Overflow does not saturate."""
    bits = to_bits(x)
    if dtype == _POWERS_OF_TWO:
        nearest = (jnp.minimum(bits, EXPONENT_MASK) + _HALF) >> MANTISSA_BITS
        return jnp.where(bits > 0, jnp.where(bits == _HALF, 0, nearest), 255)
    info = jnp.finfo(dtype)
    dropped = MANTISSA_BITS - info.nmant
    limit = int(np.float32(_first_too_large(dtype)).view(np.int32))
    size = jnp.minimum(bits & 0x7FFFFFFF, limit)
    smallest_normal = (BIAS + info.minexp) << MANTISSA_BITS
    exponent = jnp.maximum(size & EXPONENT_MASK, smallest_normal)
    # Adding a number whose last place is the result's rounds to even, and counts those places.
    large = exponent + (dropped << MANTISSA_BITS)
    places = to_bits(from_bits(size) + from_bits(large)) - large
    codes = places + ((exponent - smallest_normal) >> dropped)
    if dtype in _IEEE:
        codes = jnp.where(x == x, codes, int(np.array(np.nan, dtype).view(np.uint8)))
    sign = (bits >> 24) & 0x80
    if dtype in _UNSIGNED_ZERO:
        sign &= codes + 0x7F  # which clears it for zero alone
    return codes | sign
