"""Functions of a number's bits. Narrow types are worked on as int32."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.float_bits import BIAS, MANTISSA_BITS, to_bits
from ascend_xla_backend.kernel.frontend.interpreter import decomposition


def _width(x: Array) -> int:
    return jnp.iinfo(x.dtype).bits


def _zero_extended(x: Array) -> Array:
    """An integer's bits, as the low bits of an int32."""
    wide = x.astype(jnp.int32)
    return wide if _width(x) == 32 else wide & ((1 << _width(x)) - 1)


@decomposition("population_count")
def population_count(x: Array) -> Array:
    # Each step adds neighbouring counts. The masks hide the sign bits that a shift brings in.
    bits = _zero_extended(x)
    pairs = bits - ((bits >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    octets = (nibbles + (nibbles >> 4)) & 0x0F0F0F0F
    return ((octets * 0x01010101) >> 24).astype(x.dtype)


@decomposition("clz")
def count_leading_zeros(x: Array) -> Array:
    """Reads the place of the highest bit from the exponent of the nearest float32."""
    bits = _zero_extended(x)
    width = _width(x)
    if width > MANTISSA_BITS:  # a zero after the highest bit stops it from rounding up
        bits &= ~lax.shift_right_logical(bits, 1)
    exponent = lax.shift_right_logical(to_bits(bits.astype(jnp.float32)), MANTISSA_BITS)
    return jnp.clip(BIAS + width - 1 - exponent, 0, width).astype(x.dtype)


@decomposition("mulhi")
def multiply_high(x: Array, y: Array) -> Array:
    """The upper half of the whole product. At 32 bits, it is summed from products of 16."""
    if _width(x) < 32:
        return (x.astype(jnp.int32) * y.astype(jnp.int32) >> _width(x)).astype(x.dtype)
    x_low, x_high = x & 0xFFFF, x >> 16
    y_low, y_high = y & 0xFFFF, y >> 16
    middle = x_high * y_low + lax.shift_right_logical(x_low * y_low, x.dtype.type(16))
    other = x_low * y_high + (middle & 0xFFFF)
    return x_high * y_high + (middle >> 16) + (other >> 16)


class _Format:
    """The fields of a 16-bit or 32-bit float, whose bits are held sign-extended in int32."""

    def __init__(self, dtype: np.dtype) -> None:
        info = jnp.finfo(dtype)
        if info.bits < 16:
            raise AscendError(f"{dtype} is only a stored type.", fix="Convert it to float32 first.")
        self._dtype = dtype
        self._integer = np.dtype(f"int{info.bits}")
        self.mantissa_bits = int(info.nmant)
        self.exponent_bits = int(info.nexp)
        self.sign_mask = -(1 << (info.bits - 1))
        self.infinity = ((1 << self.exponent_bits) - 1) << self.mantissa_bits
        self.nan = self.infinity | (1 << (self.mantissa_bits - 1))

    def to_bits(self, x: Array) -> Array:
        return lax.bitcast_convert_type(x, self._integer).astype(jnp.int32)

    def from_bits(self, bits: Array) -> Array:
        return lax.bitcast_convert_type(bits.astype(self._integer), self._dtype)


@decomposition("nextafter")
def next_after(x: Array, y: Array) -> Array:
    """Steps through the bits, since floating-point comparisons would flush subnormals."""
    form = _Format(x.dtype)
    start, goal = map(form.to_bits, jnp.broadcast_arrays(x, y))
    start_size = start & ~form.sign_mask
    goal_size = goal & ~form.sign_mask
    # 1 away from zero, -1 towards it, and 0 at the goal.
    step = jnp.where((start ^ goal) < 0, -1, jnp.clip(goal_size - start_size, -1, 1))
    from_zero = (goal & form.sign_mask) + jnp.minimum(goal_size, 1)
    bits = jnp.where(start_size == 0, from_zero, start + step)
    is_nan = jnp.maximum(start_size, goal_size) > form.infinity
    return form.from_bits(jnp.where(is_nan, form.nan, bits))


@decomposition("reduce_precision")
def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int, **_: Any) -> Array:
    """Rounds to even. What the narrower exponent cannot hold becomes infinity or zero."""
    form = _Format(x.dtype)
    dropped = form.mantissa_bits - mantissa_bits
    if dropped <= 0 and exponent_bits >= form.exponent_bits:
        return x
    bits = form.to_bits(x)
    size = bits & ~form.sign_mask
    rounded = size
    if dropped > 0:
        is_odd = (size >> dropped) & 1
        rounded = (size + is_odd + ((1 << (dropped - 1)) - 1)) & -(1 << dropped)
    if exponent_bits < form.exponent_bits:
        bias = (1 << (form.exponent_bits - 1)) - 1
        reach = (1 << (exponent_bits - 1)) - 1
        exponent = rounded >> form.mantissa_bits
        rounded = jnp.where(exponent > bias + reach, form.infinity, rounded)
        rounded = jnp.where(exponent <= bias - reach, 0, rounded)
    return form.from_bits(jnp.where(size > form.infinity, bits, bits - size + rounded))
