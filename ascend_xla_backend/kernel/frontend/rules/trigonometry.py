"""The circular and hyperbolic functions, and their inverses.

Each keeps its relative accuracy for every float32. The polynomials are minimax fits.
"""

from functools import cache
from math import factorial, log, pi
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ascend_xla_backend.kernel.frontend.float_bits import (
    BIAS,
    MANTISSA_BITS,
    biased_exponent,
    negated_where,
    significand,
    times_sign,
    to_bits,
)
from ascend_xla_backend.kernel.frontend.interpreter import decomposition
from ascend_xla_backend.kernel.frontend.rules.maths import in_float32, polynomial

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2^192 / (2 pi)
_QUARTER_TURN = 1 << 30  # in fixed point, where a turn is 2^32 and so wraps to nothing

# The coefficients of x^3, x^5 and so on; for the cosine, of x^2, x^4 and so on.
_SINE = (-0.16666655, 0.0083321575, -0.00019514783)  # up to pi / 4
_COSINE = (-0.5, 0.041666646, -0.0013887312, 2.4432586e-05)  # up to pi / 4
_ARCSINE = (0.16666752, 0.074952975, 0.045470364, 0.024179565, 0.042166233)  # up to 1 / 2
_ARCTANGENT = (  # up to 1
    -0.33333153, 0.19993773, -0.14211054, 0.10666, -0.07552204, 0.043211732, -0.016367843,
    0.0029206697,
)  # fmt: skip
_HYPERBOLIC_SINE = tuple(1 / factorial(n) for n in (3, 5, 7, 9))  # up to 1, by Taylor
_LARGE = 2.0**16  # from here on, float32 rounds x^2 + 1 to x^2


def _odd_series(x: Array, coefficients: tuple[float, ...]) -> Array:
    """x + coefficients[0] x^3 + coefficients[1] x^5 + ..."""
    square = x * x
    return x + x * (square * polynomial(square, coefficients))


class _Turns(NamedTuple):
    """For each exponent, the turns in one unit of the significand, without whole turns.

    They are (high * 2^24 + low % 2^24 + fraction) / 2^56, where `%` keeps the sign of bit 23.
    """

    high: np.ndarray
    low: np.ndarray  # its top 8 bits overlap `high`
    fraction: np.ndarray


@cache
def _turns_by_exponent() -> _Turns:
    high, low, fraction = [], [], []
    for exponent in range(256):
        scale = 1 << (192 + BIAS + MANTISSA_BITS - exponent - 56)
        whole = (_TURNS_PER_RADIAN + scale // 2) // scale
        high.append(((whole + (1 << 23)) >> 24) % 2**32)
        low.append(whole % 2**32)
        fraction.append((_TURNS_PER_RADIAN - whole * scale) / scale)
    return _Turns(
        np.array(high, np.uint32).view(np.int32),
        np.array(low, np.uint32).view(np.int32),
        np.array(fraction, np.float32),
    )


class _Angle(NamedTuple):
    """An angle, as a whole number of quarter turns and a remainder of at most pi / 4."""

    quadrant: Array  # in the top two bits. The others mean nothing
    sine: Array  # of the remainder
    cosine: Array

    @property
    def is_even(self) -> Array:
        return (self.quadrant & _QUARTER_TURN) == 0


def _reduce(size: Array) -> _Angle:
    """Payne and Hanek's reduction of a positive angle, in int32 products that wrap.

    It finds 56 bits of the fraction of a turn, since a float32 can come within 2^-32 turns of a
    multiple of pi / 2.
    """
    exponent = biased_exponent(size)
    high, low, fraction = (jnp.take(x, exponent, mode="clip") for x in _turns_by_exponent())
    whole = significand(size)
    real = whole.astype(jnp.float32)

    # `coarse` counts 2^-32 turns and `fine` 2^-56 turns. Each is within two units.
    below_high = (low << 8).astype(jnp.float32) * 2.0**-32
    coarse = whole * high + (real * below_high).astype(jnp.int32)
    fine = whole * low + (real * fraction).astype(jnp.int32)

    # What `fine` leaves is a multiple of 2^8, so rounding to that removes the error of `coarse`.
    centred = coarse - (fine >> 24) + (_QUARTER_TURN // 2 + (1 << 7))
    leading = (centred & (_QUARTER_TURN - (1 << 8))) - _QUARTER_TURN // 2
    turns = leading.astype(jnp.float32) + fine.astype(jnp.float32) * 2.0**-24
    reduced = turns * (2 * pi / 2**32) + (size - size)  # NaN for an infinite angle
    rest = jnp.where(size < 0.785, size, reduced)
    square = rest * rest
    return _Angle(centred, _odd_series(rest, _SINE), 1 + square * polynomial(square, _COSINE))


@decomposition("sin")
@in_float32
def sin(x: Array) -> Array:
    angle = _reduce(abs(x))
    value = jnp.where(angle.is_even, angle.sine, angle.cosine)
    return times_sign(negated_where(value, angle.quadrant), x)


@decomposition("cos")
@in_float32
def cos(x: Array) -> Array:
    angle = _reduce(abs(x))
    value = jnp.where(angle.is_even, angle.cosine, angle.sine)
    return negated_where(value, angle.quadrant + _QUARTER_TURN)


@decomposition("tan")
@in_float32
def tan(x: Array) -> Array:
    angle = _reduce(abs(x))
    opposite = jnp.where(angle.is_even, angle.sine, -angle.cosine)
    adjacent = jnp.where(angle.is_even, angle.cosine, angle.sine)
    return times_sign(opposite / adjacent, x)


@decomposition("atan")
@in_float32
def atan(x: Array) -> Array:
    size = abs(x)
    angle = _odd_series(jnp.minimum(size, 1 / size), _ARCTANGENT)
    return times_sign(jnp.where(size > 1, pi / 2 - angle, angle), x)


@decomposition("atan2")
@in_float32
def atan2(y: Array, x: Array) -> Array:
    y, x = jnp.broadcast_arrays(y, x)
    height = abs(y)
    width = abs(x)
    shorter = jnp.minimum(height, width)
    longer = jnp.maximum(height, width)
    slope = jnp.where(longer == 0, 0, jnp.where(shorter == jnp.inf, 1, shorter / longer))
    angle = _odd_series(slope, _ARCTANGENT)
    angle = jnp.where(to_bits(height) > to_bits(width), pi / 2 - angle, angle)
    return times_sign(jnp.where(to_bits(x) < 0, pi - angle, angle), y)


def _small_arcsine(size: Array) -> Array:
    """asin(size) up to 1 / 2. Above that it is acos(size) / 2, by the half-angle formula."""
    return _odd_series(jnp.where(size > 0.5, jnp.sqrt(0.5 - 0.5 * size), size), _ARCSINE)


@decomposition("asin")
@in_float32
def asin(x: Array) -> Array:
    size = abs(x)
    angle = _small_arcsine(size)
    return times_sign(jnp.where(size > 0.5, pi / 2 - 2 * angle, angle), x)


@decomposition("acos")
@in_float32
def acos(x: Array) -> Array:
    size = abs(x)
    angle = _small_arcsine(size)
    near_an_end = jnp.where(x < 0, pi - 2 * angle, 2 * angle)
    return jnp.where(size > 0.5, near_an_end, pi / 2 - times_sign(angle, x))


def _half_exp(size: Array) -> Array:
    """exp(size) / 2, which is finite a little further than exp(size) is."""
    root = jnp.exp(0.5 * size)
    return (0.5 * root) * root


@decomposition("sinh")
@in_float32
def sinh(x: Array) -> Array:
    size = abs(x)
    half = _half_exp(size)
    value = jnp.where(size < 1, _odd_series(size, _HYPERBOLIC_SINE), half - 0.25 / half)
    return times_sign(value, x)


@decomposition("cosh")
@in_float32
def cosh(x: Array) -> Array:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _log_of_sum(x: Array, excess: Array) -> Array:
    """log(1 + excess), where that sum nears 2 x as x grows, and may overflow."""
    is_large = x > _LARGE
    return jnp.log1p(jnp.where(is_large, x - 1, excess)) + jnp.where(is_large, log(2), 0)


@decomposition("asinh")
@in_float32
def asinh(x: Array) -> Array:
    size = abs(x)
    square = x * x
    return times_sign(_log_of_sum(size, size + square / (1 + jnp.sqrt(1 + square))), x)


@decomposition("acosh")
@in_float32
def acosh(x: Array) -> Array:
    return _log_of_sum(x, x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))


@decomposition("atanh")
@in_float32
def atanh(x: Array) -> Array:
    size = abs(x)
    return times_sign(0.5 * jnp.log1p(2 * size / (1 - size)), x)
