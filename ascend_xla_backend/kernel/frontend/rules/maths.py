"""Functions that the chip lacks, written with those that it has.

Each keeps its relative accuracy over its whole range, infinities included.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from math import factorial, log, pi, sqrt
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ascend_xla_backend.kernel.frontend.interpreter import decomposition


def in_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    """Rounds a 16-bit result once, at the end."""

    @wraps(function)
    def widened(*operands: Array, **_: Any) -> Array:
        return function(*(x.astype(jnp.float32) for x in operands)).astype(operands[0].dtype)

    return widened


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """coefficients[0] + coefficients[1] x + ..."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _minus_one(like: Array) -> np.ndarray:
    """-1 in the type of `like`, which for an unsigned one is its largest value."""
    return np.array(-1).astype(like.dtype)


@decomposition("neg")
def negative(x: Array) -> Array:
    return x * _minus_one(x)


@decomposition("not")
def invert(x: Array) -> Array:
    return x ^ True if x.dtype == bool else _minus_one(x) - x


@decomposition("sign")
def sign(x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return jnp.minimum(x, 1)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.clip(x, -1, 1)
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))


@decomposition("clamp")
def clamp(low: Array, x: Array, high: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, low), high)


@decomposition("is_finite")
def is_finite(x: Array) -> Array:
    return abs(x) < jnp.inf


@decomposition("square")
def square(x: Array) -> Array:
    return x * x


@decomposition("integer_pow")
def integer_power(x: Array, *, y: int) -> Array:
    if y <= 0:
        return jnp.ones_like(x) if y == 0 else 1 / integer_power(x, y=-y)
    if y == 1:
        return x
    half = integer_power(x * x, y=y // 2)
    return half * x if y % 2 else half


@decomposition("reciprocal")
@in_float32
def reciprocal(x: Array) -> Array:
    return 1 / x


@decomposition("rsqrt")
@in_float32
def reciprocal_square_root(x: Array) -> Array:
    return 1 / jnp.sqrt(x)  # TRSQRT is the hardware's low-precision estimate


@decomposition("exp2")
@in_float32
def exp2(x: Array) -> Array:
    return jnp.exp(x * log(2))


@decomposition("log2")
@in_float32
def log2(x: Array) -> Array:
    return jnp.log(x) / log(2)


@decomposition("logistic")
@in_float32
def logistic(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


@decomposition("expm1")
@in_float32
def expm1(x: Array) -> Array:
    series = x * polynomial(x, [1 / factorial(n) for n in range(1, 9)])
    return jnp.where(abs(x) < 0.5, series, jnp.exp(x) - 1)


@decomposition("log1p")
@in_float32
def log1p(x: Array) -> Array:
    # The quotient undoes the rounding of 1 + x.
    total = 1 + x
    corrected = jnp.where(total == 1, x, jnp.log(total) * (x / (total - 1)))
    return jnp.where(x == jnp.inf, x, corrected)


@decomposition("tanh")
@in_float32
def tanh(x: Array) -> Array:
    grown = expm1(2 * jnp.clip(x, -10, 10))
    return grown / (grown + 2)


@decomposition("erf")
@in_float32
def erf(x: Array) -> Array:
    taylor = [2 / sqrt(pi) * (-1) ** n / (factorial(n) * (2 * n + 1)) for n in range(8)]
    # Abramowitz and Stegun, 7.1.26.
    t = 1 / (1 + 0.3275911 * abs(x))
    fit = polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = 1 - t * fit * jnp.exp(-x * x)
    return jnp.where(abs(x) < 0.75, x * polynomial(x * x, taylor), jnp.where(x < 0, -far, far))


@decomposition("erfc")
@in_float32
def erfc(x: Array) -> Array:
    # The Chebyshev fit of Numerical Recipes, section 6.2.
    t = 1 / (1 + 0.5 * abs(x))
    fit = [-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806]
    fit += [0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277]
    tail = t * jnp.exp(polynomial(t, fit) - x * x)
    return jnp.where(x < 0, 2 - tail, tail)


@decomposition("erf_inv")
@in_float32
def inverse_erf(x: Array) -> Array:
    # Giles, "Approximating the erfinv function".
    centre = [1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087]
    centre += [-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08]
    tails = [2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773]
    tails += [-0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257]
    w = -jnp.log((1 - x) * (1 + x))
    ratio = jnp.where(w < 5, polynomial(w - 2.5, centre), polynomial(jnp.sqrt(w) - 3, tails))
    return x * jnp.where(w == jnp.inf, w, ratio)


@decomposition("pow")
@in_float32
def power(x: Array, y: Array) -> Array:
    size = jnp.where((y == 0) | ((abs(x) == 1) & (y == y)), 1, jnp.exp(y * jnp.log(abs(x))))
    whole = jnp.floor(y) == y
    odd = whole & (jnp.floor(y * 0.5) * 2 != y)
    signed = jnp.where(odd & ((x < 0) | (1 / x < 0)), -size, size)
    return jnp.where(x == 1, 1, jnp.where((x < 0) & ~whole & (x > -jnp.inf), jnp.nan, signed))
