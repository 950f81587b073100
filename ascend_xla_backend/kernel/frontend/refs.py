"""A kernel's refs, as strided views of global memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block, held_as
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Op, Value
from ascend_xla_backend.program.dtypes import signless
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.scalars import Index


@dataclass(frozen=True)
class Axis:
    """One axis of a view. `stride` counts elements."""

    size: int
    stride: int
    valid: Index | None = None  # the elements before the array's edge, if the view may pass it


@dataclass(frozen=True)
class AxisSlice:
    """`size` elements of an axis, `step` apart."""

    start: Index
    size: int
    step: int = 1
    length: Index | None = None  # if less than `size` is wanted, as known only at run time


@dataclass(frozen=True)
class Ref:
    """A strided view of an array in global memory."""

    tensor: Tensor
    dtype: str
    stored: str  # the type of its elements in memory
    offset: Index
    axes: tuple[Axis, ...]
    guards: tuple[Index, ...] = ()  # the valid extents of axes that were indexed away

    @classmethod
    def of(cls, tensor: Tensor, dtype: str, shape: Sequence[int] | None = None) -> "Ref":
        shape = tensor.shape if shape is None else shape
        axes = (Axis(size, prod(shape[axis + 1 :])) for axis, size in enumerate(shape))
        return cls(tensor, dtype, signless(tensor.dtype), 0, tuple(axes))

    @classmethod
    def scratch(cls, shape: tuple[int, ...], dtype: str) -> "Ref":
        return cls.of(Tensor("scratch", "workspace", held_as(dtype), shape), dtype)

    @classmethod
    def holding(cls, builder: Builder, block: Block) -> "Ref":
        """A new temporary, to which `block` has been stored."""
        tensor = Tensor("temporary", "temporary", held_as(block.dtype), block.shape)
        ref = cls.of(tensor, block.dtype)
        ref.store(builder, block)
        return ref

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    def select(self, builder: Builder, indices: Sequence[Index | AxisSlice]) -> "Ref":
        """Indexes the leading axes. An integer drops its axis."""
        offset = self.offset
        axes = []
        guards = list(self.guards)
        for axis, index in zip(self.axes, indices, strict=False):
            start = index.start if isinstance(index, AxisSlice) else index
            offset += start * axis.stride
            valid = None if axis.valid is None else axis.valid - start
            if not isinstance(index, AxisSlice):
                if valid is not None:
                    guards.append(valid)
                continue
            if valid is not None and index.step != 1:
                valid = builder.index("div", valid + (index.step - 1), index.step)
            if index.length is not None:
                valid = index.length if valid is None else builder.index("min", valid, index.length)
            axes.append(Axis(index.size, axis.stride * index.step, valid))
        axes += self.axes[len(indices) :]
        return replace(self, offset=offset, axes=tuple(axes), guards=tuple(guards))

    def permute(self, order: Sequence[int]) -> "Ref":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Sequence[int]) -> "Ref":
        """This view with a new shape. Axes that merge or split must be evenly spaced in memory."""
        old = [axis for axis in self.axes if axis.size > 1]
        axes: list[Axis] = []
        run = Axis(1, 1)  # what is left of the old axes taken so far, from the right
        for size in reversed(shape):
            while run.size % size:
                axis = old.pop()
                is_even = run.size == 1 or axis.stride == run.stride * run.size
                if not is_even or (axis.valid is not None and axis.size != size):
                    raise AscendError(
                        "this view of a ref cannot be reshaped.", fix="Load it first."
                    )
                run = axis if run.size == 1 else Axis(run.size * axis.size, run.stride)
            axes.insert(0, Axis(size, run.stride, run.valid))
            run = Axis(run.size // size, run.stride * size)
        guards = (axis.valid for axis in self.axes if axis.size == 1 and axis.valid is not None)
        return replace(self, axes=tuple(axes), guards=(*self.guards, *guards))

    def load(self, builder: Builder) -> Block:
        def value(index: tuple[int, ...]) -> Value:
            if 0 in self.shape:
                return 0
            view = self.select(builder, index)
            if not self.axes and self.tensor.read_only:
                return builder.let("load", view._window(builder))
            return builder.convert(view._load_tile(builder), held_as(self.dtype))

        return Block.build(self.shape, self.dtype, value)

    def store(self, builder: Builder, block: Block) -> None:
        if self.tensor.read_only:
            raise AscendError(f"`{self.tensor.name}` is read-only.", fix="Alias it to an output.")
        if 0 in self.shape:
            return
        block = block.broadcast_to(self.shape)
        for index in np.ndindex(self.shape[:-2]):
            tile = builder.convert(block.tile(builder, index), self.stored)
            self.select(builder, index)._store_tile(builder, tile)

    # A transfer moves rows of adjacent elements. Other views are transposed, or taken row by row.

    def _load_tile(self, builder: Builder) -> Op:
        rows, columns = self._matrix_axes()
        if _adjacent(columns):
            return builder.load(self._window(builder))
        if _adjacent(rows):
            return builder.transpose(replace(self, axes=(columns, rows))._load_tile(builder))
        lines = (self.select(builder, [row]) for row in range(rows.size))
        return builder.concat([line._load_tile(builder) for line in lines], 0)

    def _store_tile(self, builder: Builder, tile: Op) -> None:
        rows, columns = self._matrix_axes()
        if _adjacent(columns):
            builder.store(self._window(builder), tile)
        elif _adjacent(rows):
            replace(self, axes=(columns, rows))._store_tile(builder, builder.transpose(tile))
        else:
            for row in range(rows.size):
                line = builder.slice(tile, row, 0, 1, columns.size)
                self.select(builder, [row])._store_tile(builder, line)

    def _matrix_axes(self) -> tuple[Axis, Axis]:
        rows, columns = (Axis(1, 0), Axis(1, 0), *self.axes)[-2:]
        return rows, columns

    def _window(self, builder: Builder) -> Window:
        rows, columns = self._matrix_axes()
        valid_rows = rows.valid
        for guard in self.guards:  # no row is valid unless each of these is positive
            is_inside = builder.index("lt", 0, guard)
            if_inside = rows.size if valid_rows is None else valid_rows
            valid_rows = builder.index("select", is_inside, if_inside, 0)
        stride = rows.stride if rows.size > 1 else columns.size
        return Window(
            self.tensor, self.stored, self.offset, rows.size, columns.size, stride,
            valid_rows, columns.valid,
        )  # fmt: skip


def _adjacent(axis: Axis) -> bool:
    return axis.stride == 1 or axis.size == 1
