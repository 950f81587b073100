"""Reductions and matrix products."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block, held_as
from ascend_xla_backend.kernel.frontend.interpreter import Context, decomposition, rule
from ascend_xla_backend.kernel.frontend.rules.shapes import reshaped, transposed
from ascend_xla_backend.kernel.ir.operations import Kind, Op
from ascend_xla_backend.program.dtypes import FLOATS


def _reduce(kind: Kind, context: Context, x: Block, *, axes: Sequence[int], **_: Any) -> Block:
    builder = context.builder
    rank = len(x.shape)
    wide = "f32" if x.dtype in (*FLOATS, "bool") else "i32"
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))

    def reduced(index: tuple[int, ...]) -> Op:
        ranges = [range(x.shape[axis]) if axis in axes else [i] for axis, i in enumerate(index)]
        tiles = (builder.convert(x.tile(builder, i), wide) for i in product(*ranges))
        tile = reduce(
            partial(builder.elementwise, Kind.ADD if kind is Kind.SUM else Kind.MAX), tiles
        )
        for axis in (0, 1):
            if axis + rank - 2 in axes:
                tile = builder.reduce(kind, tile, axis)
        return builder.convert(tile, held_as(x.dtype))

    return reshaped(builder, Block.build(kept, x.dtype, reduced), context.shape)


rule("reduce_sum")(partial(_reduce, Kind.SUM))
rule("reduce_max")(partial(_reduce, Kind.AMAX))


@rule("reduce_or")
def reduce_or(context: Context, x: Block, **params: Any) -> Block:
    if x.dtype != "bool":
        raise AscendError("the chip has no bitwise reduction.", fix="Reduce a mask instead.")
    return _reduce(Kind.AMAX, context, x, **params)


@decomposition("reduce_and")
def reduce_and(x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    result: Array = ~lax.reduce_or(~x, axes)
    return result


@decomposition("reduce_min")
def reduce_min(x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    flip = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    return flip(flip(x).max(axes))


@rule("dot_general")
def dot_general(
    context: Context, a: Block, b: Block, *, dimension_numbers: lax.DotDimensionNumbers, **_: Any
) -> Block:
    builder = context.builder
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    if a.dtype == b.dtype and a.dtype in (*FLOATS, "i8"):
        dtype = a.dtype
    elif {a.dtype, b.dtype} & set(FLOATS):
        dtype = "f32"
    else:
        raise AscendError(
            f"the cube cannot multiply {a.dtype} by {b.dtype}.",
            fix="Use int8 or floating-point operands.",
        )

    def matrices(x: Block, batch: Sequence[int], summed: Sequence[int], left: bool) -> Block:
        """An operand as [batch, rows, columns]."""
        free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
        rows, columns = (free, summed) if left else (summed, free)
        sizes = (prod(x.shape[axis] for axis in axes) for axes in (batch, rows, columns))
        return reshaped(builder, transposed(builder, x, [*batch, *rows, *columns]), tuple(sizes))

    a = matrices(a, a_batch, a_summed, left=True)
    b = matrices(b, b_batch, b_summed, left=False)

    def multiplied(index: tuple[int, ...]) -> Op:
        left, right = (builder.convert(x.tile(builder, index), dtype) for x in (a, b))
        return builder.convert(builder.matmul(left, right), context.dtype)

    result = Block.build((*a.shape[:2], b.shape[2]), context.dtype, multiplied)
    return reshaped(builder, result, context.shape)
