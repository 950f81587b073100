"""Reductions and matrix products."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ascend_xla_backend.kernel.frontend.blocks import Block, bits_of, dtype_name, held_as, is_float8
from ascend_xla_backend.kernel.frontend.interpreter import Context, Results, decomposition, rule
from ascend_xla_backend.kernel.frontend.rules.conversion import cast
from ascend_xla_backend.kernel.frontend.rules.promotion import in_any_type
from ascend_xla_backend.kernel.frontend.rules.shapes import reshaped, transposed
from ascend_xla_backend.kernel.ir.operations import Kind, Op
from ascend_xla_backend.program.dtypes import FLOATS

_FIT_INT8 = {"i8", "i4", "u4", "bool"}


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


rule("reduce_sum")(in_any_type(partial(_reduce, Kind.SUM)))
rule("reduce_max")(in_any_type(partial(_reduce, Kind.AMAX)))


@rule("reduce_or")
def reduce_or(context: Context, x: Block, *, axes: Sequence[int], **_: Any) -> Results:
    if x.dtype == "bool":
        return _reduce(Kind.AMAX, context, x, axes=axes)
    return context.call(partial(_reduce_bits, lax.bitwise_or, axes=axes), x)


@decomposition("reduce_xor")
def reduce_xor(x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return _reduce_bits(lax.bitwise_xor, x, axes)


def _reduce_bits(combine: Callable[[Array, Array], Array], x: Array, axes: Sequence[int]) -> Array:
    """Halves each axis until it has one element. Zeros pad it, and change neither reduction."""
    for axis in axes:
        while x.shape[axis] > 1:
            widths = [(0, size % 2 if other == axis else 0) for other, size in enumerate(x.shape)]
            x = combine(*jnp.split(jnp.pad(x, widths), 2, axis))
    return x.squeeze(axes)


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
    dtype = _factor_type(a.dtype, b.dtype, context.dtype)
    if dtype is None:
        [total] = context.trace(partial(_dot_by_digits, dimension_numbers=dimension_numbers), a, b)
        return cast(context, total, context.dtype)
    a = cast(context, a, dtype)
    b = cast(context, b, dtype)

    def matrices(x: Block, batch: Sequence[int], summed: Sequence[int], left: bool) -> Block:
        """An operand as [batch, rows, columns]."""
        free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
        rows, columns = (free, summed) if left else (summed, free)
        sizes = (prod(x.shape[axis] for axis in axes) for axes in (batch, rows, columns))
        return reshaped(builder, transposed(builder, x, [*batch, *rows, *columns]), tuple(sizes))

    a = matrices(a, a_batch, a_summed, left=True)
    b = matrices(b, b_batch, b_summed, left=False)

    def multiplied(index: tuple[int, ...]) -> Op:
        return builder.matmul(a.tile(builder, index), b.tile(builder, index))

    result = Block.build((*a.shape[:2], b.shape[2]), "i32" if dtype == "i8" else "f32", multiplied)
    return reshaped(builder, cast(context, result, context.dtype), context.shape)


def _factor_type(a: str, b: str, result: str) -> str | None:
    """The type in which the cube multiplies two factors exactly, if it has one."""
    if {a, b} <= _FIT_INT8:
        return "i8"
    wide = {x for x in (a, b) if bits_of(x) > 8}  # bfloat16 holds any narrower type exactly
    if not any(x in FLOATS or is_float8(x) for x in (a, b, result)):
        return None
    if wide <= {"bf16"}:
        return "bf16"
    return "f16" if wide == {"f16"} and not (is_float8(a) or is_float8(b)) else "f32"


def _dot_by_digits(a: Array, b: Array, dimension_numbers: lax.DotDimensionNumbers) -> Array:
    """Multiplies integers that are wider than int8 as long multiplication does, modulo 2^32."""
    terms = [
        lax.dot_general(left, right, dimension_numbers, preferred_element_type=jnp.int32)
        << 8 * (i + j)
        for (i, left), (j, right) in product(enumerate(_digits(a)), enumerate(_digits(b)))
        if i + j < 4
    ]
    return reduce(lax.add, terms)


def _digits(x: Array) -> list[Array]:
    """Returns the signed digits of base 256, the least significant first."""
    count = 1 if dtype_name(x.dtype) in _FIT_INT8 else min(4, x.dtype.itemsize + 1)
    rest = x.astype(jnp.int32)
    digits = []
    for _ in range(count):
        digits.append(rest.astype(jnp.int8))
        rest = (rest - digits[-1]) >> 8
    return digits
