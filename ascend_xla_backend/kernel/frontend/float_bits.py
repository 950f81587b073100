"""The fields of a float32, for rules that work on its bits."""

import jax.numpy as jnp
from jax import Array, lax

MANTISSA_BITS = 23
BIAS = 127
SIGN_MASK = -(1 << 31)
EXPONENT_MASK = 0x7F800000


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def biased_exponent(size: Array) -> Array:
    """The exponent field of a float with no sign."""
    return to_bits(size) >> MANTISSA_BITS


def significand(size: Array) -> Array:
    """The 24-bit integer m for which a normal float is m * 2^(biased_exponent - 150)."""
    return (to_bits(size) & ((1 << MANTISSA_BITS) - 1)) + (1 << MANTISSA_BITS)


def power_of_two(exponent: Array) -> Array:
    return from_bits((exponent + BIAS) << MANTISSA_BITS)


def negated_where(x: Array, bits: Array) -> Array:
    """`x` with its sign flipped wherever the top bit of `bits` is set."""
    return from_bits(to_bits(x) + (bits & SIGN_MASK))  # a sum that wraps is cheaper than `xor`


def times_sign(x: Array, y: Array) -> Array:
    """`x`, negated where `y` is negative or -0."""
    return negated_where(x, to_bits(y))
