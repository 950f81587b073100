"""Elementwise primitives that the IR has directly. Scalars stay on the scalar unit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block, held_as
from ascend_xla_backend.kernel.frontend.interpreter import Context, Results, rule
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import UNARY, Kind, Op, Value
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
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
    "and": Kind.AND,
    "or": Kind.OR,
    "xor": Kind.XOR,
    "shift_left": Kind.SHL,
    "shift_right_arithmetic": Kind.SHR,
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
_ON_MASKS = {Kind.AND: Kind.MUL, Kind.OR: Kind.MAX, Kind.XOR: Kind.NE}  # which hold 0.0 and 1.0


def apply(builder: Builder, kind: Kind, *operands: Block) -> Value:
    """Emits one elementwise operation, on the scalar unit if that can do it."""
    dtype = operands[-1].dtype
    scalars = [x.first for x in operands if not isinstance(x.first, Op)]
    if len(scalars) == len(operands) and dtype in ("i32", "bool", "f32") and kind not in UNARY:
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
    rule(_primitive)(partial(_direct, _kind))
rule("gt")(partial(_swapped, Kind.LT))
rule("ge")(partial(_swapped, Kind.LE))


@rule("rem")
def remainder(context: Context, a: Block, b: Block) -> Block:
    if a.dtype in FLOATS:
        raise AscendError(
            "the chip has no exact floating-point remainder.", fix="Use x - y * floor(x / y)."
        )
    return _direct(Kind.REM, context, a, b)


@rule("abs")
def absolute(context: Context, x: Block) -> Results:
    if x.dtype in FLOATS:
        return _direct(Kind.ABS, context, x)
    return context.call(lambda x: jnp.maximum(x, -x), x)


@rule("round")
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


@rule("convert_element_type")
def convert(context: Context, x: Block, **_: Any) -> Block:
    return cast(context.builder, x, context.dtype)


def cast(builder: Builder, x: Block, new: str) -> Block:
    """`x` converted to the type `new`."""
    old = x.dtype

    def converted(part: Block) -> Value:
        value = part.first
        if old == new:
            return value
        if new == "bool":
            return apply(builder, Kind.NE, part, Block.of(0.0 if old in FLOATS else 0, old))
        if isinstance(value, int | float) and new in FLOATS:
            with np.errstate(over="ignore"):
                return float(np.asarray(value).astype(NUMPY[new]))
        if not isinstance(value, Op) and new in ("f32", "i32"):
            if (old in FLOATS) == (new in FLOATS):
                return value
            return builder.let("float" if new == "f32" else "int", value)
        return builder.convert(value if isinstance(value, Op) else part.tile(builder), new)

    return each(x.shape, new, converted, x)


@rule("copy", "stop_gradient", "multiple_of", "pvary", "reshard", "optimization_barrier")
def identity(context: Context, *operands: Block, **_: Any) -> Results:
    return list(operands) if context.equation.primitive.multiple_results else operands[0]
