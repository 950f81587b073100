"""How matrices and 16-bit pools are held in memory."""

from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Format = Literal["float32", "bfloat16"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """A matrix [out, in], or a stack of them, in the published element order. Only kernels open it.

    Until it is loaded, `data` is a ShapeDtypeStruct. `scales` belongs to quantised formats.
    """

    data: Any
    scales: Array | None = None
    format: Format = field(default="float32", metadata={"static": True})
    axes: tuple[str | None, ...] = field(default=(), metadata={"static": True})


def storage_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type in which to hold an array that will be sliced or updated.

    XLA's CPU compiler widens a whole bfloat16 array to take one slice of it, so those are
    held as their bits.
    """
    return jnp.dtype(jnp.uint16 if dtype == jnp.bfloat16 else dtype)


def to_storage(x: Array) -> Array:
    return lax.bitcast_convert_type(x, storage_dtype(x.dtype))


def from_storage(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x
