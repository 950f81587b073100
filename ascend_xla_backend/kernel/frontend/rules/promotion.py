"""Arithmetic in the types that the IR lacks: unsigned integers, 4-bit integers and FP8."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from ascend_xla_backend.jax_types import Params
from ascend_xla_backend.kernel.frontend.blocks import Block, is_float8
from ascend_xla_backend.kernel.frontend.interpreter import Context, Results, Rule

_FIT_INT32 = ("u16", "u8", "i4", "u4")
_ORDERED = ("lt", "le", "gt", "ge", "max", "min", "reduce_max")


def in_any_type(native: Rule) -> Rule:
    """Extends a primitive's rule from the IR's own types to all of them."""

    def lower(context: Context, *operands: Block, **params: Any) -> Results:
        primitive = context.equation.primitive
        dtype = operands[0].dtype
        function: Callable[..., Array]
        if dtype in _FIT_INT32 or is_float8(dtype):
            function = partial(_widened, primitive, params)
        elif dtype == "u32" and primitive.name in _ORDERED:
            function = partial(_in_signed_order, primitive, params)
        elif dtype == "u32" and primitive.name in _DIVISIONS:
            function = _DIVISIONS[primitive.name]
        else:
            return native(context, *operands, **params)
        return context.call(function, *operands)

    return lower


def _widened(primitive: Primitive, params: Params, *operands: Array) -> Array:
    dtype = operands[0].dtype
    wide = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32
    result: Array = primitive.bind(*(x.astype(wide) for x in operands), **params)
    return result if result.dtype == bool else result.astype(dtype)


def _in_signed_order(primitive: Primitive, params: Params, *operands: Array) -> Array:
    """Flipping the top bit takes uint32's order to int32's."""
    top_bit = jnp.uint32(2**31)
    flipped = (lax.bitcast_convert_type(x + top_bit, jnp.int32) for x in operands)
    result: Array = primitive.bind(*flipped, **params)
    return result if result.dtype == bool else result.astype(jnp.uint32) + top_bit


def _unsigned_quotient(a: Array, b: Array) -> Array:
    """Divides half of `a`, which int32 holds. The doubled quotient is at most one short."""
    half = lax.div((a >> 1).astype(jnp.int32), b.astype(jnp.int32)).astype(jnp.uint32)
    estimate = jnp.where(b.astype(jnp.int32) < 0, 0, 2 * half)
    quotient = estimate + (a - estimate * b >= b)
    return jnp.where(b == 0, jnp.uint32(2**32 - 1), quotient)


_DIVISIONS: dict[str, Callable[[Array, Array], Array]] = {
    "div": _unsigned_quotient,
    "rem": lambda a, b: a - _unsigned_quotient(a, b) * b,
}
