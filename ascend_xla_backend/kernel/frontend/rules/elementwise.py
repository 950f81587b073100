"""Elementwise primitives that the IR has directly. Scalars stay on the scalar unit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block, held_as
from ascend_xla_backend.kernel.frontend.interpreter import Context, rule
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.tiles import UNARY, Op, Value
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.scalars import Scalar


def each(
    shape: tuple[int, ...], dtype: str, value: Callable[..., Value], *operands: Block
) -> Block:
    """Broadcasts the operands to `shape`, and calls `value` with their parts for each tile."""
    spread = [operand.broadcast_to(shape) for operand in operands]

    def at(index: tuple[int, ...]) -> Value:
        return value(*(Block.of(x.values[index], x.dtype) for x in spread))

    return Block.build(shape, dtype, at)


def apply(builder: Builder, name: str, *operands: Block) -> Value:
    dtype, values = operands[-1].dtype, [operand.first for operand in operands]
    on_scalar_unit = dtype in ("i32", "bool", "f32") and name not in UNARY
    if on_scalar_unit and not any(isinstance(value, Op) for value in values):
        return _scalar(builder, name, dtype, *values)
    values = [operand.operand(builder, ()) for operand in operands]
    if not isinstance(values[-1], Op):  # the last operand gives the result its type
        values[-1] = builder.expand(values[-1], (1, 1), held_as(dtype))
    if dtype == "bool":
        name = {"and": "mul", "or": "max", "xor": "ne"}.get(name, name)
    return builder.elementwise(name, *values)


def _scalar(builder: Builder, name: str, dtype: str, *values: Any) -> Scalar:
    if dtype == "f32":
        return builder.let(f"f{name}", *values)
    if name in ("add", "sub"):
        result: Scalar = values[0] + values[1] if name == "add" else values[0] - values[1]
        return result
    return builder.product(*values) if name == "mul" else builder.let(name, *values)


def _direct(name: str, context: Context, *operands: Block, **_: Any) -> Block:
    return each(context.shape, context.dtype, partial(apply, context.builder, name), *operands)


def _swapped(name: str, context: Context, a: Block, b: Block) -> Block:
    return _direct(name, context, b, a)


for _name in "add sub mul div max min and or xor eq ne lt le exp log sqrt floor ceil".split():
    rule(_name)(partial(_direct, _name))
rule("add_any")(partial(_direct, "add"))
rule("shift_left")(partial(_direct, "shl"))
rule("shift_right_arithmetic")(partial(_direct, "shr"))
rule("gt")(partial(_swapped, "lt"))
rule("ge")(partial(_swapped, "le"))


@rule("rem")
def remainder(context: Context, a: Block, b: Block) -> Block:
    if a.dtype in FLOATS:
        raise AscendError(
            "the chip has no exact floating-point remainder.", fix="Use x - y * floor(x / y)."
        )
    return _direct("rem", context, a, b)


@rule("abs")
def absolute(context: Context, x: Block) -> Any:
    if x.dtype in FLOATS:
        return _direct("abs", context, x)
    return context.call(lambda x: jnp.maximum(x, -x), x)


@rule("round")
def round_(context: Context, x: Block, *, rounding_method: lax.RoundingMethod) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _direct("round", context, x)

    def away_from_zero(x: Array) -> Array:
        whole = jnp.floor(abs(x))
        return jnp.sign(x) * jnp.where(abs(x) - whole >= 0.5, whole + 1, whole)

    return context.call(away_from_zero, x)


@rule("select_n")
def select_n(context: Context, which: Block, *cases: Block) -> Any:
    if which.dtype == "bool":
        return _direct("select", context, which, cases[-1], cases[0])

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
            return apply(builder, "ne", part, Block.of(0.0 if old in FLOATS else 0, old))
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
def identity(context: Context, *operands: Block, **_: Any) -> Any:
    return list(operands) if context.equation.primitive.multiple_results else operands[0]
