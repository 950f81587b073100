"""The exact floating-point remainder, as C's `fmod` gives it.

With x = m * 2^e and y = n * 2^f for 24-bit m and n, it is (m * 2^(e - f) mod n) * 2^f. The power
is found by repeated squaring, so the time does not depend on the data.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ascend_xla_backend.kernel.frontend.float_bits import (
    BIAS,
    MANTISSA_BITS,
    biased_exponent,
    power_of_two,
    significand,
    times_sign,
)
from ascend_xla_backend.kernel.frontend.rules.maths import in_float32

_SQUARINGS = 3
_LARGEST_POWER = 30  # of two, that int32 holds


class _Modulus(NamedTuple):
    """Arithmetic modulo a 24-bit number. A residue has either sign, and about that size at most.

    A quotient is estimated in float32. The int32 products wrap, but their difference is small, and
    so is exact.
    """

    value: Array
    reciprocal: Array

    def reduce(self, x: Array) -> Array:
        return self._subtract_multiple(x, x.astype(jnp.float32))

    def multiply(self, a: Array, b: Array) -> Array:
        """a * b, reduced to a few times the modulus."""
        return self._subtract_multiple(a * b, a.astype(jnp.float32) * b.astype(jnp.float32))

    def least(self, x: Array) -> Array:
        """The residue from 0 up to the modulus."""
        quotient = jnp.rint(x.astype(jnp.float32) * self.reciprocal).astype(jnp.int32)
        nearest = x - quotient * self.value
        return nearest + (self.value & (nearest >> 31))

    def _subtract_multiple(self, wrapped: Array, estimate: Array) -> Array:
        return wrapped - (estimate * self.reciprocal).astype(jnp.int32) * self.value


@in_float32
def float_remainder(x: Array, y: Array) -> Array:
    """x - y * trunc(x / y), with no rounding. It has the sign of `x`."""
    x, y = jnp.broadcast_arrays(x, y)
    dividend = abs(x)
    divisor = abs(y)
    n = significand(divisor)
    modulus = _Modulus(n, 1 / n.astype(jnp.float32))
    gap = jnp.maximum(biased_exponent(dividend) - biased_exponent(divisor), 0)
    squared = jnp.minimum(gap >> _SQUARINGS, _LARGEST_POWER)
    left_over = gap - (squared << _SQUARINGS)

    power = modulus.reduce(power_of_two(squared).astype(jnp.int32))
    for _ in range(_SQUARINGS):
        power = modulus.reduce(modulus.multiply(power, power))
    residue = modulus.multiply(power, significand(dividend))
    residue = modulus.multiply(residue, power_of_two(left_over).astype(jnp.int32))
    residue = modulus.least(residue)

    scale = power_of_two(biased_exponent(divisor) - BIAS)
    exact = residue.astype(jnp.float32) * 2.0**-MANTISSA_BITS * scale
    size = jnp.where(biased_exponent(dividend) < biased_exponent(divisor), dividend, exact)
    return jnp.where((dividend < jnp.inf) & (divisor > 0), times_sign(size, x), jnp.nan)
