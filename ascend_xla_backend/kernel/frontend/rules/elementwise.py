"""Elementwise primitives that the IR has directly. Scalars stay on the scalar unit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ascend_xla_backend.kernel.frontend.blocks import Block, bits_of, held_as
from ascend_xla_backend.kernel.frontend.interpreter import Context, Results, rule
from ascend_xla_backend.kernel.frontend.rules.promotion import in_any_type
from ascend_xla_backend.kernel.frontend.rules.remainder import float_remainder
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import UNARY, Kind, Op, Value
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.scalars import Scalar, as_index


def each(
    shape: tuple[int, ...], dtype: str, value: Callable[..., Value], *operands: Block
) -> Block:
    """Broadcasts the operands to `shape`, and calls `value` with their parts for each tile."""
    spread = [operand.broadcast_to(shape) for operand in operands]

    def at(index: tuple[int, ...]) -> Value:
        return value(*(Block.of(x.values[index], x.dtype) for x in spread))

    return Block.build(shape, dtype, at)


# The primitives that are one operation of the IR.
_KINDS = {
    "add": Kind.ADD,
    "add_any": Kind.ADD,
    "sub": Kind.SUB,
    "mul": Kind.MUL,
    "div": Kind.DIV,
    "max": Kind.MAX,
    "min": Kind.MIN,
    "shift_left": Kind.SHL,
    "eq": Kind.EQ,
    "ne": Kind.NE,
    "lt": Kind.LT,
    "le": Kind.LE,
    "exp": Kind.EXP,
    "log": Kind.LOG,
    "sqrt": Kind.SQRT,
    "floor": Kind.FLOOR,
    "ceil": Kind.CEIL,
}
# These give the same bits in every integer type.
_BITWISE = {"and": Kind.AND, "or": Kind.OR, "xor": Kind.XOR, "shift_right_arithmetic": Kind.SHR}
_ON_MASKS = {Kind.AND: Kind.MUL, Kind.OR: Kind.MAX, Kind.XOR: Kind.NE}  # which hold 0.0 and 1.0


def apply(builder: Builder, kind: Kind, *operands: Block) -> Value:
    """Emits one elementwise operation, on the scalar unit if that can do it."""
    dtype = operands[-1].dtype
    scalars = [x.first for x in operands if not isinstance(x.first, Op)]
    is_scalar = len(scalars) == len(operands) and held_as(dtype) in ("i32", "f32")
    if is_scalar and kind not in UNARY:
        return _on_scalar_unit(builder, kind, dtype, scalars)
    values = [operand.operand(builder, ()) for operand in operands]
    if not isinstance(values[-1], Op):  # the last operand gives the result its type
        values[-1] = builder.expand(values[-1], (1, 1), held_as(dtype))
    if dtype == "bool":
        kind = _ON_MASKS.get(kind, kind)
    return builder.elementwise(kind, *values)


def _on_scalar_unit(builder: Builder, kind: Kind, dtype: str, values: Sequence[Scalar]) -> Scalar:
    """A scalar operation has the name of its kind, with an `f` before it for floats."""
    if dtype == "f32":
        return builder.let(f"f{kind.value}", *values)
    if kind is Kind.SHR_LOGICAL:
        x, count = map(as_index, values)
        is_valid = builder.let("eq", builder.let("and", count, -32), 0)
        kept = builder.let("select", is_valid, builder.index("shl", 1, 32 - count) - 1, 0)
        return builder.let("and", builder.let("shr", x, count), kept)
    if kind not in (Kind.ADD, Kind.SUB, Kind.MUL):
        return builder.let(kind.value, *values)
    a, b = map(as_index, values)
    if kind is Kind.MUL:
        return builder.product(a, b)
    return a + b if kind is Kind.ADD else a - b


def _direct(kind: Kind, context: Context, *operands: Block, **_: Any) -> Block:
    return each(context.shape, context.dtype, partial(apply, context.builder, kind), *operands)


def _swapped(kind: Kind, context: Context, a: Block, b: Block) -> Block:
    return _direct(kind, context, b, a)


for _primitive, _kind in _KINDS.items():
    rule(_primitive)(in_any_type(partial(_direct, _kind)))
for _primitive, _kind in _BITWISE.items():
    rule(_primitive)(partial(_direct, _kind))
rule("gt")(in_any_type(partial(_swapped, Kind.LT)))
rule("ge")(in_any_type(partial(_swapped, Kind.LE)))


@rule("shift_right_logical")
def shift_right_logical(context: Context, x: Block, counts: Block) -> Results:
    def in_a_byte(x: Array, counts: Array) -> Array:
        return ((x.astype(jnp.int8) & 15) >> (counts.astype(jnp.int8) & 15)).astype(x.dtype)

    if bits_of(x.dtype) == 4:
        return context.call(in_a_byte, x, counts)
    return _direct(Kind.SHR_LOGICAL, context, x, counts)


@rule("rem")
@in_any_type
def remainder(context: Context, a: Block, b: Block) -> Results:
    if a.dtype in FLOATS:
        return context.call(float_remainder, a, b)
    return _direct(Kind.REM, context, a, b)


@rule("abs")
@in_any_type
def absolute(context: Context, x: Block) -> Results:
    if x.dtype in FLOATS:
        return _direct(Kind.ABS, context, x)
    return context.call(lambda x: jnp.maximum(x, -x), x)


@rule("round")
@in_any_type
def round_(context: Context, x: Block, *, rounding_method: lax.RoundingMethod) -> Results:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _direct(Kind.ROUND, context, x)

    def away_from_zero(x: Array) -> Array:
        whole = jnp.floor(abs(x))
        return jnp.sign(x) * jnp.where(abs(x) - whole >= 0.5, whole + 1, whole)

    return context.call(away_from_zero, x)


@rule("select_n")
def select_n(context: Context, which: Block, *cases: Block) -> Results:
    if which.dtype == "bool":
        return _direct(Kind.SELECT, context, which, cases[-1], cases[0])

    def chain(which: Array, chosen: Array, *others: Array) -> Array:
        for number, case in enumerate(others, 1):
            chosen = jnp.where(which == number, case, chosen)
        return chosen

    return context.call(chain, which, *cases)
