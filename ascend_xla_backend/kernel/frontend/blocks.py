"""A kernel's arrays of any rank, held as two-dimensional tiles."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jax.typing import ArrayLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Op, Shape, Value
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.scalars import Index, Scalar, as_index

_DTYPES = {NUMPY[name]: name for name in ("f32", "f16", "bf16", "i32", "i8")}
_DTYPES |= {np.dtype(bool): "bool", np.dtype(np.uint16): "u16"}


def dtype_name(dtype: np.dtype) -> str:
    """The backend's name for an element type, such as f32."""
    if dtype not in _DTYPES:
        known = ", ".join(map(str, _DTYPES))
        raise AscendError(f"the backend has no {dtype} arrays.", fix=f"Use one of {known}.")
    return _DTYPES[dtype]


def held_as(dtype: str) -> str:
    """The type of the tiles that hold `dtype`: float32 for booleans, and 16 bits for uint16."""
    return {"bool": "f32", "u16": "i16"}.get(dtype, dtype)


def tile_shape(shape: tuple[int, ...]) -> Shape:
    rows, columns = (1, 1, *shape)[-2:]
    return rows, columns


@dataclass(frozen=True)
class Block:
    """An array, as one value for each index of all but its last two axes. A vector is a row.

    Broadcasts are left implicit: a value may be a scalar, a row or a column.
    """

    shape: tuple[int, ...]
    dtype: str
    values: np.ndarray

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
        """`scalar`, for a block of one integer."""
        return as_index(self.scalar(builder))


def constant_block(builder: Builder, values: ArrayLike, dtype: np.dtype) -> Block:
    array = np.asarray(values, dtype)
    name = dtype_name(dtype)
    if array.ndim == 0:
        return Block.of(float(array) if name in FLOATS else int(array), name)
    return Block.build(
        array.shape, name, lambda i: builder.constant(np.atleast_2d(array[i]), held_as(name))
    )
