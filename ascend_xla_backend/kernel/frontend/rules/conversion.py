"""Conversions between element types.

The IR converts between floats and signed integers. Unsigned integers, 4-bit integers and FP8 are
held as the bits of a signed type, and their conversions are built here.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.kernel.frontend import float8
from ascend_xla_backend.kernel.frontend.blocks import JAX_TYPES, Block, bits_of, is_float8
from ascend_xla_backend.kernel.frontend.interpreter import Context, rule
from ascend_xla_backend.kernel.frontend.rules.elementwise import apply, each
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Value
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY, signless

_NATIVE = ("bool", "i32", "i16", "i8", *FLOATS)


@rule("convert_element_type")
def convert(context: Context, x: Block, **_: Any) -> Block:
    return cast(context, x, context.dtype)


def cast(context: Context, x: Block, new: str) -> Block:
    """`x` converted to the type `new`, as XLA converts it."""
    old = x.dtype
    if old == new:
        return x
    if is_float8(old):
        codes = cast(context, replace(x, dtype="u8"), "i32")
        [wide] = context.trace(partial(float8.to_float32, dtype=JAX_TYPES[old]), codes)
        return cast(context, wide, new)
    if is_float8(new):
        encode = partial(float8.from_float32, dtype=JAX_TYPES[new])
        [codes] = context.trace(encode, cast(context, x, "f32"))
        return replace(cast(context, codes, "i8"), dtype=new)
    if new == "bool" or (old in _NATIVE and new in _NATIVE):
        return _native(context.builder, x, new)
    if old in FLOATS:
        [whole] = context.trace(partial(_saturated, dtype=JAX_TYPES[new]), cast(context, x, "f32"))
        return _truncated(context, whole, new)
    if new not in FLOATS:
        return _truncated(context, _extended(context, x), new)
    if old == "u32":
        [wide] = context.trace(_uint32_as_float, x)
        return cast(context, wide, new)
    return cast(context, _extended(context, x), new)


def _native(builder: Builder, x: Block, new: str) -> Block:
    old = x.dtype

    def converted(part: Block) -> Value:
        value = part.first
        if old == new:
            return value
        if new == "bool":
            return apply(builder, Kind.NE, part, Block.of(0.0 if old in FLOATS else 0, old))
        if isinstance(value, int | float) and (new in FLOATS or old not in FLOATS):
            with np.errstate(over="ignore"):
                constant = np.asarray(value).astype(NUMPY[new])
            return float(constant) if new in FLOATS else int(constant)
        if not isinstance(value, Op) and new in ("f32", "i32"):
            if (old in FLOATS) == (new in FLOATS):
                return value
            return builder.let("float" if new == "f32" else "int", value)
        return builder.convert(value if isinstance(value, Op) else part.tile(builder), new)

    return each(x.shape, new, converted, x)


def _extended(context: Context, x: Block) -> Block:
    """An integer's value as int32, or its bits if it is uint32."""
    signed = "i8" if x.dtype in ("i4", "u4") else signless(x.dtype)
    wide = _native(context.builder, replace(x, dtype=signed), "i32")
    if x.dtype in ("u4", "u8", "u16"):
        [wide] = context.trace(lambda bits: bits & (2 ** bits_of(x.dtype) - 1), wide)
    return wide


def _truncated(context: Context, x: Block, new: str) -> Block:
    """The low bits of an int32."""
    if bits_of(new) > 4:
        return replace(_native(context.builder, x, signless(new)), dtype=new)
    [extended] = context.trace(lambda bits: bits << 28 >> 28, x)
    return replace(_native(context.builder, extended, "i8"), dtype=new)


def _saturated(x: Array, dtype: np.dtype) -> Array:
    """Rounds towards zero into a type's range, and gives the bits as int32."""
    if dtype != np.uint32:
        return jnp.clip(x.astype(jnp.int32), jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    upper = (x - 2.0**31).astype(jnp.int32) + jnp.iinfo(jnp.int32).min
    return jnp.where(x >= 2.0**31, upper, jnp.maximum(x.astype(jnp.int32), 0))


def _uint32_as_float(x: Array) -> Array:
    """Each half converts exactly, so only the sum is rounded."""
    high, low = (lax.bitcast_convert_type(half, jnp.int32) for half in (x >> 16, x & 0xFFFF))
    return high.astype(jnp.float32) * 2.0**16 + low.astype(jnp.float32)
