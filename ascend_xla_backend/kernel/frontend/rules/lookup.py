"""Looks up single elements in a table that is held in the Unified Buffer."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ascend_xla_backend.kernel.frontend.blocks import Block, held_as
from ascend_xla_backend.kernel.frontend.interpreter import Context, rule
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Kind, Op, is_column, spans
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.program import natural_pitch

_look_up_p = Primitive("ascend_look_up")
_look_up_p.def_abstract_eval(lambda table, columns: ShapedArray(columns.shape, table.dtype))
# Generated kernels hold it too, and are compared with Pallas's interpreter.
_on_host = mlir.lower_fun(partial(jnp.take_along_axis, axis=1), multiple_results=False)
mlir.register_lowering(_look_up_p, _on_host)


def look_up(table: Array, columns: Array, longest: int) -> Array:
    """Returns `table[i, columns[i, j]]`, for use in a decomposition.

    A table of one row serves every row of `columns`, which must be inside it. It is taken `longest`
    columns at a time.
    """
    if table.shape[1] <= longest:
        found: Array = _look_up_p.bind(table, columns)
        return found
    result = jnp.zeros(columns.shape, table.dtype)
    for start, length in spans(table.shape[1], longest):
        inside = jnp.clip(columns - start, 0, length - 1)
        part = look_up(table[:, start : start + length], inside, longest)
        result = jnp.where(columns - start == inside, part, result)
    return result


def as_words(builder: Builder, x: Op) -> Op:
    """`x` in a 32-bit type that holds its values, since only those can be gathered."""
    return builder.convert(x, "f32" if x.dtype in FLOATS else "i32")


@rule(_look_up_p.name)
def _look_up(context: Context, table: Block, columns: Block) -> Block:
    builder = context.builder
    words = as_words(builder, table.tile(builder))
    indices = columns.tile(builder)
    rows, count = indices.shape
    is_shared = words.shape[0] == 1
    row_pitch = 0 if is_shared else natural_pitch(words.shape[1], words.dtype)
    height = max(1, context.largest_tile // max(row_pitch, natural_pitch(count, "i32")))

    def gathered(row: int, height: int, column: int, width: int) -> Op:
        positions = builder.slice(indices, row, column, height, width)
        source = words
        if not is_shared:
            source = builder.slice(words, row, 0, height, words.shape[1])
            starts = builder.constant(np.arange(height)[:, None] * row_pitch, "i32")
            positions = builder.elementwise(Kind.ADD, positions, starts)
        if is_column(positions.shape):
            return builder.transpose(builder.gather(source, builder.transpose(positions)))
        return builder.gather(source, positions)

    strips = [
        builder.concat(
            [gathered(*down, *across) for across in spans(count, context.largest_tile)], 1
        )
        for down in spans(rows, height)
    ]
    result = builder.convert(builder.concat(strips, 0), held_as(table.dtype))
    return Block.of(result, table.dtype, columns.shape)
