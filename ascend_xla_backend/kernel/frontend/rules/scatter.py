"""Scatters into values, as a loop that updates one slice at a time. Later updates win."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.access import Step, for_each
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import Context, rule
from ascend_xla_backend.kernel.frontend.ramps import index_array
from ascend_xla_backend.kernel.frontend.ranges import clamp
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref
from ascend_xla_backend.kernel.frontend.rules.conversion import cast
from ascend_xla_backend.kernel.frontend.rules.updates import Combine, adding, combining, overwriting
from ascend_xla_backend.program.scalars import Index

_COMBINES: dict[str, Combine] = {
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


def _step(context: Context) -> Step:
    name = context.equation.primitive.name.replace("_", "-")
    if name == "scatter-add":
        return adding(context)
    if name in _COMBINES:
        return combining(context, _COMBINES[name])
    if context.equation.params["update_jaxpr"] is not None:
        raise AscendError(
            "`.at[].apply` is not supported.", fix="Use `x.at[i].set(function(x[i]))`."
        )
    return overwriting(context)


@rule(
    "scatter", "scatter-add", *_COMBINES, "scatter_add", *(x.replace("-", "_") for x in _COMBINES)
)
def scatter(
    context: Context,
    x: Block,
    indices: Block,
    updates: Block,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> Block:
    builder = context.builder
    numbers = dimension_numbers
    step = _step(context)
    result = Ref.scratch(x.shape, x.dtype)
    result.store(builder, x)
    table = index_array(builder, cast(context, indices, "i32"))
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
            if mode != lax.GatherScatterMode.CLIP:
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
