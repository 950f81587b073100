"""The element types that a tile can have."""

import jax.numpy as jnp
import numpy as np

NUMPY: dict[str, np.dtype] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(jnp.bfloat16),
    "i32": np.dtype(np.int32),
    "i8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),  # only for masks, eight elements to a byte
}
FLOATS = ("f32", "f16", "bf16")


def size_of(dtype: str) -> int:
    """Returns the bytes in one element."""
    return NUMPY[dtype].itemsize


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
