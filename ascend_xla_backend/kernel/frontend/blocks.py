"""A kernel's arrays of any rank, held as two-dimensional tiles."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.float8 import FLOAT8
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Op, Shape, Value
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY, signless
from ascend_xla_backend.program.scalars import Index, Scalar, as_index

_FLOAT8 = {dtype.name: dtype for dtype in map(np.dtype, FLOAT8)}
# Each element type that a kernel may use, by the backend's name for it.
JAX_TYPES: dict[str, np.dtype] = {
    **NUMPY,
    "bool": np.dtype(bool),
    "i4": np.dtype(jnp.int4),
    "u4": np.dtype(jnp.uint4),
    **_FLOAT8,
}
_NAMES = {dtype: name for name, dtype in JAX_TYPES.items()}


def dtype_name(dtype: np.dtype) -> str:
    """The backend's name for an element type, such as f32."""
    if dtype not in _NAMES:
        raise AscendError(
            f"the backend has no {dtype} arrays.",
            fix="Use bool, an integer of 4 to 32 bits, FP8, float16, bfloat16 or float32.",
        )
    return _NAMES[dtype]


def is_float8(dtype: str) -> bool:
    return dtype in _FLOAT8


def bits_of(dtype: str) -> int:
    return 4 if dtype in ("i4", "u4") else 8 * JAX_TYPES[dtype].itemsize


def held_as(dtype: str) -> str:
    """The type of the tiles that hold `dtype`.

    A boolean is 0.0 or 1.0. Any other type that the IR lacks is its bits, sign-extended.
    """
    if dtype == "bool":
        return "f32"
    return "i8" if bits_of(dtype) <= 8 else signless(dtype)


def tile_shape(shape: tuple[int, ...]) -> Shape:
    rows, columns = (1, 1, *shape)[-2:]
    return rows, columns


@dataclass(frozen=True)
class Provenance:
    """Where the elements of a block came from, if primitives have only moved them since."""

    sources: tuple["Block", ...]
    positions: Callable[[], np.ndarray]  # of each element, in the sources laid end to end
    is_awkward: bool  # whether the moves passed through memory, or through many tiles


@dataclass(frozen=True)
class Block:
    """An array, as one value for each index of all but its last two axes. A vector is a row.

    Broadcasts are left implicit: a value may be a scalar, a row or a column.
    """

    shape: tuple[int, ...]
    dtype: str
    values: np.ndarray
    provenance: Provenance | None = None

    @classmethod
    def build(
        cls, shape: tuple[int, ...], dtype: str, value: Callable[[tuple[int, ...]], Value]
    ) -> "Block":
        values = np.empty(shape[:-2], object)
        for index in np.ndindex(values.shape):
            values[index] = value(index)
        return cls(shape, dtype, values)

    @classmethod
    def of(cls, value: Value, dtype: str, shape: tuple[int, ...] = ()) -> "Block":
        return cls.build(shape, dtype, lambda _: value)

    @property
    def first(self) -> Value:
        value: Value = self.values.flat[0]
        return value

    def broadcast_to(self, shape: tuple[int, ...]) -> "Block":
        """This block with `shape`, by NumPy's rules. It emits nothing."""
        padded = (1,) * (len(shape) - len(self.shape)) + self.shape
        if len(padded) > len(shape) or any(
            size not in (1, wanted) for size, wanted in zip(padded, shape, strict=True)
        ):
            raise AscendError(f"an operand of shape {self.shape} does not broadcast to {shape}.")
        return Block(shape, self.dtype, np.broadcast_to(self.values, shape[:-2]))

    def operand(self, builder: Builder, index: tuple[int, ...]) -> Value:
        """The value at `index`, fit to be used with tiles."""
        value: Value = self.values[index]
        if self.dtype != "bool" or isinstance(value, Op):
            return value
        return float(value) if isinstance(value, int | float) else builder.let("float", value)

    def tile(self, builder: Builder, index: tuple[int, ...] = ()) -> Op:
        """The whole tile at `index`."""
        shape = tile_shape(self.shape)
        return builder.expand(self.operand(builder, index), shape, held_as(self.dtype))

    def scalar(self, builder: Builder) -> Scalar:
        """A block of one element, moved to the scalar unit if it is not there already."""
        value = self.first
        if not isinstance(value, Op):
            return value
        return builder.extract(builder.convert(value, "f32" if self.dtype in FLOATS else "i32"))

    def index(self, builder: Builder) -> Index:
        """The value of a block of one integer, on the scalar unit."""
        bits = as_index(self.scalar(builder))
        if self.dtype in ("u4", "u8", "u16"):
            return builder.index("and", bits, 2 ** bits_of(self.dtype) - 1)
        return bits


def constant_block(builder: Builder, values: ArrayLike, dtype: np.dtype) -> Block:
    array = np.asarray(values, dtype)
    name = dtype_name(dtype)
    if name in ("i4", "u4"):
        array = array.astype(jnp.int4).astype(np.int8)
    elif name != "bool":
        array = array.view(NUMPY[held_as(name)])
    if array.ndim == 0:
        return Block.of(float(array) if name in FLOATS else int(array), name)
    return Block.build(
        array.shape, name, lambda i: builder.constant(np.atleast_2d(array[i]), held_as(name))
    )
