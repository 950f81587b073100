"""Primitives that rearrange elements. What tiles cannot do goes through the workspace."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array, lax

from ascend_xla_backend.kernel.frontend.blocks import Block, constant_block, held_as, tile_shape
from ascend_xla_backend.kernel.frontend.interpreter import Context, decomposition, rule
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref
from ascend_xla_backend.kernel.frontend.rules.rearrangement import rearranges
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Op, Value, is_aligned


def reshaped(builder: Builder, x: Block, shape: tuple[int, ...]) -> Block:
    old = tile_shape(x.shape)
    new = tile_shape(shape)
    if old == new:
        return Block(shape, x.dtype, x.values.reshape(shape[:-2]))
    if x.values.size == 1 and not isinstance(x.first, Op):
        return Block.of(x.first, x.dtype, shape)
    if old == new[::-1] and 1 in old:
        return reshaped(builder, _swap_last_axes(builder, x), shape)
    if old[1] == 1 < old[0]:  # as rows, columns can be joined and split
        return reshaped(builder, _swap_last_axes(builder, x), shape)
    if new[1] == 1 < new[0]:
        return _swap_last_axes(builder, reshaped(builder, x, (*shape[:-2], 1, new[0])))
    is_dense = all(is_aligned(columns, held_as(x.dtype)) for _, columns in (old, new))
    if old[1] != new[1] and not is_dense:
        return Ref.of(Ref.holding(builder, x).tensor, x.dtype, shape).load(builder)
    rows = builder.concat([x.tile(builder, index) for index in np.ndindex(x.values.shape)], 0)
    rows = builder.reshape(rows, (prod(shape) // new[1], new[1]))
    starts = np.arange(prod(shape[:-2])).reshape(shape[:-2]) * new[0]
    return Block.build(shape, x.dtype, lambda i: builder.slice(rows, int(starts[i]), 0, *new))


def transposed(builder: Builder, x: Block, order: Sequence[int]) -> Block:
    rank = len(order)
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshaped(builder, x, shape)
    if set(order[-2:]) == {rank - 2, rank - 1}:
        x = x if order[-1] == rank - 1 else _swap_last_axes(builder, x)
        return Block(shape, x.dtype, x.values.transpose(order[:-2]))
    if rank - 1 in order[-2:]:
        return Ref.holding(builder, x).permute(order).load(builder)
    step = [*(axis for axis in order[:-1] if axis != rank - 1), rank - 1, order[-1]]
    return transposed(builder, transposed(builder, x, step), [step.index(axis) for axis in order])


def _swap_last_axes(builder: Builder, x: Block) -> Block:
    def swapped(index: tuple[int, ...]) -> Value:
        value: Value = x.values[index]
        return builder.transpose(value) if isinstance(value, Op) else value

    return Block.build((*x.shape[:-2], *tile_shape(x.shape)[::-1]), x.dtype, swapped)


@rule("squeeze")
@rearranges(lambda shape, x, **_: x.reshape(shape))
def squeeze(context: Context, x: Block, **_: Any) -> Block:
    return reshaped(context.builder, x, context.shape)


@rule("reshape")
@rearranges(
    lambda shape, x, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(shape)
)
def reshape(context: Context, x: Block, *, dimensions: Sequence[int] | None, **_: Any) -> Block:
    if dimensions:
        x = transposed(context.builder, x, dimensions)
    return reshaped(context.builder, x, context.shape)


@rule("transpose")
@rearranges(lambda _, x, permutation: x.transpose(permutation))
def transpose(context: Context, x: Block, *, permutation: Sequence[int]) -> Block:
    return transposed(context.builder, x, permutation)


def _broadcast_array(
    shape: Sequence[int], x: np.ndarray, /, *, broadcast_dimensions: Sequence[int], **_: Any
) -> np.ndarray:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(
        np.expand_dims(x.transpose(np.argsort(broadcast_dimensions)), added), shape
    )


@rule("broadcast_in_dim")
@rearranges(_broadcast_array)
def broadcast(
    context: Context, x: Block, *, broadcast_dimensions: Sequence[int], **_: Any
) -> Block:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    shape = context.shape
    if list(sizes) != sorted(sizes):
        x = transposed(context.builder, x, np.argsort(broadcast_dimensions).tolist())
    x = reshaped(context.builder, x, tuple(sizes.get(axis, 1) for axis in range(len(shape))))
    return x.broadcast_to(shape)


@rule("iota")
def iota(
    context: Context, *, dtype: np.dtype, shape: Sequence[int], dimension: int, **_: Any
) -> Block:
    line = np.arange(shape[dimension]).reshape(-1, *[1] * (len(shape) - 1 - dimension))
    values = constant_block(context.builder, line, dtype).values
    return Block(context.shape, context.dtype, np.broadcast_to(values, context.shape[:-2]))


def _slice_array(_: Sequence[int], x: np.ndarray, **params: Any) -> np.ndarray:
    steps = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], steps))]


@rule("slice")
@rearranges(_slice_array)
def slice_(
    context: Context,
    x: Block,
    *,
    start_indices: Sequence[int],
    strides: Sequence[int] | None,
    **_: Any,
) -> Block:
    builder = context.builder
    shape = context.shape
    steps = strides or [1] * len(shape)
    if any(step != 1 for step in steps[-2:]):
        slices = list(map(AxisSlice, start_indices, shape, steps))
        return Ref.holding(builder, x).select(builder, slices).load(builder)
    row, column = (0, 0, *start_indices)[-2:]

    def part(index: tuple[int, ...]) -> Op:
        axes = zip(start_indices, steps, index, strict=False)
        source = tuple(start + step * i for start, step, i in axes)
        return builder.slice(x.tile(builder, source), row, column, *tile_shape(shape))

    return Block.build(shape, x.dtype, part)


@rule("concatenate")
@rearranges(lambda _, *parts, dimension: np.concatenate(parts, dimension))
def concatenate(context: Context, *parts: Block, dimension: int) -> Block:
    builder = context.builder
    shape = context.shape
    axis = dimension - len(shape) + 2  # of the tiles
    parts = tuple(x for x in parts if 0 not in x.shape)
    if axis < 0:
        return Block(shape, context.dtype, np.concatenate([x.values for x in parts], dimension))
    return Block.build(
        shape, context.dtype, lambda i: builder.concat([x.tile(builder, i) for x in parts], axis)
    )


def _clamped_slices(
    builder: Builder, x: Block, starts: Sequence[Block], sizes: Sequence[int]
) -> list[AxisSlice]:
    """The slices at `starts`, each moved back inside if it would pass the edge, as in XLA."""
    slices = []
    for start, size, whole in zip(starts, sizes, x.shape, strict=True):
        first = builder.index("min", start.index(builder), whole - size)
        slices.append(AxisSlice(builder.index("max", first, 0), size))
    return slices


@rule("dynamic_slice")
def dynamic_slice(context: Context, x: Block, *starts: Block, slice_sizes: Sequence[int]) -> Block:
    builder = context.builder
    slices = _clamped_slices(builder, x, starts, slice_sizes)
    return Ref.holding(builder, x).select(builder, slices).load(builder)


@rule("dynamic_update_slice")
def dynamic_update_slice(context: Context, x: Block, update: Block, *starts: Block) -> Block:
    builder = context.builder
    ref = Ref.holding(builder, x)
    ref.select(builder, _clamped_slices(builder, x, starts, update.shape)).store(builder, update)
    return ref.load(builder)


@decomposition("split")
def split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = np.cumsum(sizes).tolist()
    return [lax.slice_in_dim(x, e - n, e, axis=axis) for e, n in zip(ends, sizes, strict=True)]


@decomposition("einshape_lo")
def einshape(x: Array, *, equation: str, sizes: Sequence[tuple[str, int]], **_: Any) -> Array:
    """Its equation is that of einops, with one letter to an axis and no spaces."""
    pattern = "->".join(" ".join(side) for side in equation.split("->"))
    return rearrange(x, pattern, **dict(sizes))


@decomposition("stack")
def stack(*parts: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


@decomposition("unstack")
def unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


@decomposition("tile")
def tile(x: Array, *, reps: Sequence[int]) -> Array:
    for axis, count in enumerate(reps):
        x = lax.concatenate([x] * count, axis)
    return x


@decomposition("pad")
def pad(x: Array, value: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    for axis, (before, after, between) in enumerate(padding_config):
        if between:
            size = x.shape[axis] * (between + 1)
            spread = lax.expand_dims(x, [axis + 1])
            x = lax.concatenate([spread, *[jnp.full(spread.shape, value)] * between], axis + 1)
            x = x.reshape(*x.shape[:axis], size, *x.shape[axis + 2 :])
            x = lax.slice_in_dim(x, 0, size - between, axis=axis)
        x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)
        low, high = (
            [jnp.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), value)] if size > 0 else []
            for size in (before, after)
        )
        x = lax.concatenate([*low, x, *high], axis)
    return x
