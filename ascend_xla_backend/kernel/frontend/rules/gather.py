"""Gathers by run-time indices, by the vector unit or as a loop that copies one slice at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ascend_xla_backend.kernel.frontend.blocks import Block, constant_block
from ascend_xla_backend.kernel.frontend.interpreter import Context, rule
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref
from ascend_xla_backend.kernel.frontend.rules.conversion import cast
from ascend_xla_backend.kernel.frontend.rules.lookup import look_up
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.program.control import For, If
from ascend_xla_backend.program.scalars import Index

_PIECES = 32  # of a table, each of which costs a look-up of every element


def _for_each(builder: Builder, shape: Sequence[int], visit: Callable[[list[Index]], None]) -> None:
    counter = builder.integer_variable("i")
    body = builder.region(lambda: visit(builder.unravel(counter, shape)))
    builder.append(For(counter, 0, prod(shape), 1, body))


def _clamp(builder: Builder, index: Index, most: int) -> Index:
    return builder.index("max", builder.index("min", index, most), 0)


def gather_by_arrays(
    builder: Builder,
    ref: Ref,
    selections: Sequence[AxisSlice | Index | Block],
    shape: tuple[int, ...],
) -> Block:
    """Loads `ref[selections]`, as NumPy means it. A Block among them is an array of indices."""
    indexed = [axis for axis, x in enumerate(selections) if not isinstance(x, AxisSlice)]
    batch = np.broadcast_shapes(*(x.shape for x in selections if isinstance(x, Block)))
    first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    tables = {
        axis: Ref.holding(builder, x) for axis, x in enumerate(selections) if isinstance(x, Block)
    }
    result = Ref.scratch(shape, ref.dtype)

    def copy_slice(position: list[Index]) -> None:
        chosen = [0 if isinstance(x, Block) else x for x in selections]
        for axis, table in tables.items():
            own = zip(position[len(batch) - len(table.shape) :], table.shape, strict=True)
            entry = table.select(builder, [0 if size == 1 else i for i, size in own]).load(builder)
            index = builder.from_either_end(entry.index(builder), ref.shape[axis])
            chosen[axis] = _clamp(builder, index, ref.shape[axis] - 1)
        target = result.select(
            builder, [*(AxisSlice(0, size) for size in shape[:first]), *position]
        )
        target.store(builder, ref.select(builder, chosen).load(builder))

    _for_each(builder, batch, copy_slice)
    return result.load(builder)


@dataclass(frozen=True)
class _ElementGather:
    """A gather from an array of shape `source`, as a look-up of each element of its `result`."""

    numbers: lax.GatherDimensionNumbers
    slice_sizes: Sequence[int]
    source: tuple[int, ...]
    result: tuple[int, ...]

    @property
    def batch_axes(self) -> list[int]:
        """The axes of the result that the indices have too."""
        return [axis for axis in range(len(self.result)) if axis not in self.numbers.offset_dims]

    @property
    def followed(self) -> dict[int, int]:
        """The axes of the source that advance with an axis of the result, and that axis."""
        numbers = self.numbers
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        sliced = [axis for axis in range(len(self.source)) if axis not in dropped]
        batches = (self.batch_axes[axis] for axis in numbers.start_indices_batching_dims)
        pairs = [*zip(sliced, numbers.offset_dims, strict=True)]
        return dict([*pairs, *zip(numbers.operand_batching_dims, batches, strict=True)])

    @property
    def is_row_wise(self) -> bool:
        """Whether each row of the result comes from the same row of the source."""
        return self.source[:-1] == self.result[:-1] and all(
            self.followed.get(axis) == axis and axis not in self.numbers.start_index_map
            for axis in range(len(self.source) - 1)
        )

    @property
    def row_length(self) -> int:
        """The length of the table in which an element is looked up."""
        return self.source[-1] if self.is_row_wise else prod(self.source)

    def gather(self, x: Array, indices: Array, fill: ArrayLike | None, longest: int) -> Array:
        position = jnp.zeros(self.result, jnp.int32)
        is_inside = jnp.ones(self.result, bool)
        for number, axis in enumerate(self.numbers.start_index_map):
            wanted = lax.index_in_dim(indices, number, -1, keepdims=False)
            wanted = lax.expand_dims(wanted, self.numbers.offset_dims)
            start = jnp.clip(wanted, 0, self.source[axis] - self.slice_sizes[axis])
            position += start * prod(self.source[axis + 1 :])
            is_inside &= start == wanted
        for axis, along in self.followed.items():
            if not self.is_row_wise or axis == len(self.source) - 1:
                offset = lax.broadcasted_iota(jnp.int32, self.result, along)
                position += offset * prod(self.source[axis + 1 :])
        columns = position.reshape(-1, self.result[-1] if self.result else 1)
        found = look_up(x.reshape(-1, self.row_length), columns, longest).reshape(self.result)
        return found if fill is None else jnp.where(is_inside, found, jnp.asarray(fill, x.dtype))


@rule("gather")
def gather(
    context: Context,
    x: Block,
    indices: Block,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: ArrayLike,
    **_: Any,
) -> Block:
    builder = context.builder
    numbers = dimension_numbers
    shape = context.shape
    indices = cast(context, indices, "i32")
    fill = fill_value if mode == lax.GatherScatterMode.FILL_OR_DROP else None
    elements = _ElementGather(numbers, slice_sizes, x.shape, shape)
    if (
        slice_sizes
        and slice_sizes[-1] == 1
        and elements.row_length <= _PIECES * context.largest_tile
    ):
        function = partial(elements.gather, fill=fill, longest=context.largest_tile)
        return context.trace(function, x, indices)[0]
    source = Ref.holding(builder, x)
    table = Ref.holding(builder, indices)
    result = Ref.scratch(shape, x.dtype)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)

    def copy_slice(position: list[Index]) -> None:
        starts: list[Index] = [0] * len(x.shape)
        outside: Index = 0
        for number, axis in enumerate(numbers.start_index_map):
            index = table.select(builder, [*position, number]).load(builder).index(builder)
            starts[axis] = _clamp(builder, index, x.shape[axis] - slice_sizes[axis])
            outside += builder.index("ne", starts[axis], index)
        for axis, own in zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        ):
            starts[axis] = position[own]
        slices = [s if a in dropped else AxisSlice(s, slice_sizes[a]) for a, s in enumerate(starts)]
        batch = iter(position)
        target = result.select(
            builder,
            [
                AxisSlice(0, n) if a in numbers.offset_dims else next(batch)
                for a, n in enumerate(shape)
            ],
        )
        target.store(builder, source.select(builder, slices).load(builder))
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            filler = constant_block(builder, fill_value, context.result_types[0].dtype)
            filling = Block.of(filler.first, x.dtype, target.shape)
            builder.append(If(outside, builder.region(lambda: target.store(builder, filling))))

    _for_each(builder, indices.shape[:-1], copy_slice)
    return result.load(builder)
