"""The element types of arrays and tiles.

Integer tiles are signless: an unsigned array is moved as the signed type of its width, and an
instruction says how it reads the bits. A u8 tile is a mask, with eight elements to a byte.
"""

import jax.numpy as jnp
import numpy as np

NUMPY: dict[str, np.dtype] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(jnp.bfloat16),
    "i32": np.dtype(np.int32),
    "i8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "i16": np.dtype(np.int16),
    "u16": np.dtype(np.uint16),
    "u32": np.dtype(np.uint32),
}
FLOATS = ("f32", "f16", "bf16")


def signless(dtype: str) -> str:
    """Returns the type of the tiles that hold an array's elements."""
    return dtype.replace("u", "i")


def size_of(dtype: str) -> int:
    """Returns the bytes in one element."""
    return NUMPY[dtype].itemsize


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
