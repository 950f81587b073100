"""Conversions between float32 and the 8-bit floats, which the chip stores but cannot compute with.

A value's code is its byte, as an int32 from 0 to 255. Both directions give XLA's results.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

# These have infinities, and NaNs above them.
_IEEE = tuple(map(np.dtype, (jnp.float8_e5m2, jnp.float8_e4m3, jnp.float8_e3m4)))
# These have one NaN, in the place of -0.
_UNSIGNED_ZERO = tuple(
    map(np.dtype, (jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz, jnp.float8_e4m3b11fnuz))
)
_POWERS_OF_TWO = np.dtype(jnp.float8_e8m0fnu)  # float32's exponent, and nothing else
FLOAT8 = (np.dtype(jnp.float8_e4m3fn), *_IEEE, *_UNSIGNED_ZERO, _POWERS_OF_TWO)

_MANTISSA_BITS = 23
_BIAS = 127
_EXPONENT_MASK = 0x7F800000
_NAN = 0x7FC00000
_HALF = 1 << (_MANTISSA_BITS - 1)  # also the bits of 2^-127


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _first_too_large(dtype: DTypeLike) -> float:
    """What the code after the largest value's would stand for, if it were a number."""
    info = jnp.finfo(dtype)
    return float(info.max) + 2.0 ** (info.maxexp - 1 - info.nmant)


def to_float32(codes: Array, dtype: DTypeLike) -> Array:
    """The values that `codes` stand for in `dtype`."""
    if dtype == _POWERS_OF_TWO:
        return _float(jnp.where(codes == 255, _NAN, jnp.maximum(codes << _MANTISSA_BITS, _HALF)))
    info = jnp.finfo(dtype)
    fields = (codes & 0x7F) << (_MANTISSA_BITS - info.nmant)
    normal = _float(fields + ((_BIAS + info.minexp - 1) << _MANTISSA_BITS))
    # The second is a subnormal's value. It is the smaller for subnormals alone.
    size = jnp.minimum(normal, normal * 2 - 2.0**info.minexp)
    limit = _first_too_large(dtype)
    if dtype in _IEEE:
        size = jnp.where(size < limit, size, jnp.where(size == limit, jnp.inf, jnp.nan))
    elif dtype not in _UNSIGNED_ZERO:
        size = jnp.where(size < limit, size, jnp.nan)
    value = _float(_bits(size) | ((codes & 0x80) << 24))
    return jnp.where(codes == 0x80, jnp.nan, value) if dtype in _UNSIGNED_ZERO else value


def from_float32(x: Array, dtype: DTypeLike) -> Array:
    """The codes of the values of `dtype` that are nearest to `x`. Overflow does not saturate."""
    bits = _bits(x)
    if dtype == _POWERS_OF_TWO:
        nearest = (jnp.minimum(bits, _EXPONENT_MASK) + _HALF) >> _MANTISSA_BITS
        return jnp.where(bits > 0, jnp.where(bits == _HALF, 0, nearest), 255)
    info = jnp.finfo(dtype)
    dropped = _MANTISSA_BITS - info.nmant
    limit = int(np.float32(_first_too_large(dtype)).view(np.int32))
    size = jnp.minimum(bits & 0x7FFFFFFF, limit)
    smallest_normal = (_BIAS + info.minexp) << _MANTISSA_BITS
    exponent = jnp.maximum(size & _EXPONENT_MASK, smallest_normal)
    # Adding a number whose last place is the result's rounds to even, and counts those places.
    large = exponent + (dropped << _MANTISSA_BITS)
    places = _bits(_float(size) + _float(large)) - large
    codes = places + ((exponent - smallest_normal) >> dropped)
    if dtype in _IEEE:
        codes = jnp.where(x == x, codes, int(np.array(np.nan, dtype).view(np.uint8)))
    sign = (bits >> 24) & 0x80
    if dtype in _UNSIGNED_ZERO:
        sign &= codes + 0x7F  # which clears it for zero alone
    return codes | sign
