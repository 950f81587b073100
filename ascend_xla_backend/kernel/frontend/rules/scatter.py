"""Scatters into values. Duplicate indices accumulate, or the later update wins.

Single elements of a small array are updated all at once, on the vector unit. Anything else is a
loop that updates one slice at a time, in scratch.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Primitive

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.access import Step, for_each
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import Context, Results, rule
from ascend_xla_backend.kernel.frontend.ramps import index_array
from ascend_xla_backend.kernel.frontend.ranges import INT32, clamp
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref
from ascend_xla_backend.kernel.frontend.rules.conversion import cast
from ascend_xla_backend.kernel.frontend.rules.updates import Combine, adding, combining, overwriting
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.program.scalars import Index

MAX_PAIRS = 2**20  # of an update and an element, for comparing each with each


class _Reducer(NamedTuple):
    """How a scatter combines an element with one update, and how it combines many updates."""

    combine: Combine
    reduce: Callable[..., Array] | None


_REDUCERS = {
    "scatter-add": _Reducer(jnp.add, jnp.sum),
    "scatter-sub": _Reducer(jnp.subtract, jnp.sum),
    "scatter-mul": _Reducer(jnp.multiply, None),
    "scatter-min": _Reducer(jnp.minimum, jnp.min),
    "scatter-max": _Reducer(jnp.maximum, jnp.max),
}

_place_p = Primitive("ascend_place")  # a row of zeros, with a row of values at their positions
_place_p.def_abstract_eval(lambda values, _, *, length: ShapedArray((length,), values.dtype))


@rule(_place_p.name)
def _place(context: Context, values: Block, positions: Block, *, length: int) -> Block:
    builder = context.builder
    row = builder.scatter(values.tile(builder), positions.tile(builder), (1, length))
    return Block.of(row, values.dtype, context.shape)


@rule("scatter", *_REDUCERS, *(name.replace("-", "_") for name in _REDUCERS))
def scatter(
    context: Context,
    x: Block,
    indices: Block,
    updates: Block,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Jaxpr | None,
    **_: Any,
) -> Results:
    reducer = _REDUCERS.get(context.equation.primitive.name.replace("_", "-"))
    if reducer is None and update_jaxpr is not None:
        raise AscendError("`.at[].apply` is not supported.", fix="Use `x.at[i].set(f(x[i]))`.")
    clips = mode == lax.GatherScatterMode.CLIP
    indices = cast(context, indices, "i32")
    count = prod(updates.shape)
    size = prod(x.shape)
    positions = partial(_positions, x.shape, dimension_numbers, clips)
    if count == prod(indices.shape[:-1]) > 1 and x.dtype in ("f32", "i32", "f16", "bf16"):
        if reducer is None and max(count, size + 1) <= context.largest_tile:
            return context.call(partial(_set_elements, positions), x, indices, updates)
        if reducer is not None and reducer.reduce and count * size <= MAX_PAIRS:
            return context.call(partial(_reduce_elements, reducer, positions), x, indices, updates)
    if reducer is None:
        step = overwriting(context)
    else:
        step = (
            adding(context) if reducer.combine is jnp.add else combining(context, reducer.combine)
        )
    return _update_slices(context.builder, step, x, indices, updates, dimension_numbers, clips)


def _positions(
    shape: tuple[int, ...], numbers: lax.ScatterDimensionNumbers, clips: bool, indices: Array
) -> Array:
    """Where each update goes in the flattened array. One that is dropped goes just past its end."""
    batch = indices.shape[:-1]
    positions = jnp.zeros(batch, jnp.int32)
    is_inside = jnp.ones(batch, bool)
    for number, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        index = indices[..., number]
        nearest = jnp.clip(index, 0, shape[axis] - 1)
        positions += nearest * prod(shape[axis + 1 :])
        is_inside &= nearest == index
    for axis, own in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        positions += lax.broadcasted_iota(jnp.int32, batch, own) * prod(shape[axis + 1 :])
    return (positions if clips else jnp.where(is_inside, positions, prod(shape))).ravel()


def _set_elements(
    positions_of: Callable[[Array], Array], x: Array, indices: Array, updates: Array
) -> Array:
    positions = positions_of(indices)
    words = updates.ravel().astype(jnp.int32 if x.dtype == jnp.int32 else jnp.float32)

    def placed(values: Array) -> Array:
        row: Array = _place_p.bind(values, positions, length=x.size + 1)
        return row[: x.size].reshape(x.shape)

    is_set = placed(jnp.ones(positions.shape, jnp.float32)) != 0
    return jnp.where(is_set, placed(words).astype(x.dtype), x)


def _reduce_elements(
    reducer: _Reducer,
    positions_of: Callable[[Array], Array],
    x: Array,
    indices: Array,
    updates: Array,
) -> Array:
    assert reducer.reduce is not None
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    least, most = (-np.inf, np.inf) if is_float else INT32
    neutral = {jnp.min: most, jnp.max: least}.get(reducer.reduce, 0)
    hits = positions_of(indices)[:, None] == jnp.arange(x.size)
    totals = reducer.reduce(jnp.where(hits, updates.ravel()[:, None], neutral), axis=0)
    return reducer.combine(x, totals.reshape(x.shape))


def _update_slices(
    builder: Builder,
    step: Step,
    x: Block,
    indices: Block,
    updates: Block,
    numbers: lax.ScatterDimensionNumbers,
    clips: bool,
) -> Block:
    result = Ref.scratch(x.shape, x.dtype)
    result.store(builder, x)
    table = index_array(builder, indices)
    source = Ref.holding(builder, updates)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_axes = (axis for axis in range(len(x.shape)) if axis not in dropped)
    window_sizes = (updates.shape[axis] for axis in numbers.update_window_dims)
    window = dict(zip(window_axes, window_sizes, strict=True))

    def update_slice(position: list[Index]) -> None:
        starts: list[Index] = [0] * len(x.shape)
        guards = []
        for number, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            index = table.entry(builder, [*position, number])
            most = x.shape[axis] - window.get(axis, 1)
            starts[axis] = clamp(builder, index, most)
            if not clips:
                guards.append(builder.index("eq", starts[axis], index))
        for axis, own in zip(
            numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
        ):
            starts[axis] = position[own]
        slices = [AxisSlice(s, window[a]) if a in window else s for a, s in enumerate(starts)]
        batch = iter(position)
        own_slices = [
            AxisSlice(0, size) if axis in numbers.update_window_dims else next(batch)
            for axis, size in enumerate(updates.shape)
        ]
        update = source.select(builder, own_slices).load(builder)
        step(result.select(builder, slices).guarded(builder, guards), update)

    for_each(builder, indices.shape[:-1], update_slice)
    return result.load(builder)
