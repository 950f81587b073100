"""How an array of each JAX type lies in global memory, where a Program has no such type.

A boolean is a byte. FP8 is its code. Two 4-bit integers share a byte, the earlier in the low half.
A random key is its words, along a last axis.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.program.dtypes import NUMPY

_NAMES = {dtype: name for name, dtype in NUMPY.items()}


def stored_type(array: Shaped) -> tuple[str, tuple[int, ...]]:
    """Returns the element type and the shape of the Tensor that holds an array."""
    if array.dtype in _NAMES:
        return _NAMES[array.dtype], tuple(array.shape)
    if not is_recoded(array) and array.dtype.itemsize == 1:
        return "i8" if array.dtype == bool else "u8", tuple(array.shape)
    stored = jax.eval_shape(to_stored, jax.ShapeDtypeStruct(array.shape, array.dtype))
    return _NAMES[stored.dtype], stored.shape


def to_stored(x: Array) -> Array:
    """Returns an array as a Program sees it."""
    if _is_key(x):
        return jax.random.key_data(x)
    if _is_four_bit(x):
        if not x.shape or x.shape[-1] % 2:
            problem = f"{x.dtype} is packed in pairs, but this array has shape {x.shape}."
            raise AscendError(problem, fix="Give its last axis an even length.")
        nibbles = x.astype(jnp.int32) & 15
        return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).astype(jnp.uint8)
    if x.dtype == bool:
        return x.astype(jnp.int8)
    return lax.bitcast_convert_type(x, jnp.uint8) if _is_float8(x) else x


def from_stored(stored: Array, like: Shaped) -> Array:
    """Undoes `to_stored`, for an array with the type of `like`."""
    if _is_key(like):
        if str(like.dtype) != "key<fry>":
            problem = f"random keys of type {like.dtype} are not supported."
            raise AscendError(problem, fix="Use JAX's default generator.")
        return jax.random.wrap_key_data(stored, impl="threefry2x32")
    if _is_four_bit(like):
        nibbles = jnp.stack([stored & 15, stored >> 4], axis=-1)
        return nibbles.reshape(like.shape).astype(like.dtype)
    if like.dtype == bool:
        return stored != 0
    return lax.bitcast_convert_type(stored, like.dtype) if _is_float8(like) else stored


def is_recoded(x: Shaped) -> bool:
    """Whether an array's bytes in global memory differ from those that NumPy would hold."""
    return _is_key(x) or _is_four_bit(x)


def _is_key(x: Shaped) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_four_bit(x: Shaped) -> bool:
    return x.dtype in (jnp.int4, jnp.uint4)


def _is_float8(x: Shaped) -> bool:
    return x.dtype.name.startswith("float8")
