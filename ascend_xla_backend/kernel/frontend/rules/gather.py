"""Gathers by run-time indices, as a loop that copies one slice at a time."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block, constant_block
from ascend_xla_backend.kernel.frontend.interpreter import Context, rule
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.program.control import For, If
from ascend_xla_backend.program.scalars import Index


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
    if indices.dtype != "i32":
        raise AscendError("indices must be int32.")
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
