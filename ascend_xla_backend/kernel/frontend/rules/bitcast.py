"""Reads the bits of one type as another. Within a row, that needs no instruction."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ascend_xla_backend.kernel.frontend.blocks import Block, bits_of, held_as
from ascend_xla_backend.kernel.frontend.interpreter import Context, decomposition, rule
from ascend_xla_backend.kernel.ir.operations import Op


@rule("bitcast_convert_type")
def bitcast(context: Context, x: Block, **_: Any) -> Block:
    """As in XLA, a narrower type has one more axis, of the parts of each wider element."""
    new = context.dtype
    if bits_of(x.dtype) == bits_of(new):
        return replace(x, dtype=new) if held_as(x.dtype) == held_as(new) else _rows(context, x, new)
    width = 1 if bits_of(x.dtype) > bits_of(new) else 2
    [rows] = context.trace(lambda x: x.reshape(*x.shape[:-width], -1), x)
    [result] = context.trace(lambda x: x.reshape(context.shape), _rows(context, rows, new))
    return result


def _rows(context: Context, x: Block, new: str) -> Block:
    """The bytes of each row of `x`, as the type `new`."""
    builder = context.builder
    shape = x.shape and (*x.shape[:-1], x.shape[-1] * bits_of(x.dtype) // bits_of(new))

    def viewed(index: tuple[int, ...]) -> Op:
        tile = x.tile(builder, index)
        if bits_of(x.dtype) == 4:
            tile = builder.pack(builder.convert(tile, "f16"))
        tile = builder.bitcast(tile, held_as(new))
        return builder.convert(builder.unpack(tile), "i8") if bits_of(new) == 4 else tile

    return Block.build(shape, new, viewed)


@decomposition("bitcast")
def bitcast_rows(x: Array, *, ty: np.dtype, dim: int = -2) -> Array:
    """`pltpu.bitcast`, for which the parts of a wider element are neighbours along `dim`."""
    if dim == x.ndim - 1:
        return x.view(ty)
    old, new = (jnp.dtype(f"uint{_bits(dtype)}") for dtype in (x.dtype, ty))
    bits = lax.bitcast_convert_type(x, old)
    step = min(_bits(old), _bits(new))
    parts = max(_bits(old), _bits(new)) // step
    if _bits(old) < _bits(new):
        rows = (bits[..., part::parts, :].astype(new) << (part * step) for part in range(parts))
        bits = sum(rows, jnp.zeros((), new))
    elif _bits(old) > _bits(new):
        split = [(bits >> (part * step)).astype(new) for part in range(parts)]
        bits = jnp.concatenate(split, axis=-1).reshape(*x.shape[:-2], -1, x.shape[-1])
    return lax.bitcast_convert_type(bits, ty)


@decomposition("pack_elementwise")
def pack_words(*parts: Array, packed_dtype: DTypeLike) -> Array:
    """Narrows several arrays, and joins their elements from the lowest bits up."""
    word = jnp.dtype(f"uint{_bits(parts[0].dtype)}")
    width = _bits(jnp.dtype(packed_dtype))
    fields = (lax.bitcast_convert_type(x.astype(packed_dtype), f"uint{width}") for x in parts)
    return sum((x.astype(word) << (n * width) for n, x in enumerate(fields)), jnp.zeros((), word))


@decomposition("unpack_elementwise")
def unpack_words(
    x: Array, *, index: int, packed_dtype: DTypeLike, unpacked_dtype: DTypeLike
) -> Array:
    width = _bits(jnp.dtype(packed_dtype))
    words = lax.bitcast_convert_type(x, f"uint{_bits(x.dtype)}")
    field = (words >> (index * width)).astype(f"uint{width}")
    return lax.bitcast_convert_type(field, packed_dtype).astype(unpacked_dtype)


def _bits(dtype: np.dtype) -> int:
    return jnp.iinfo(dtype).bits if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype).bits
