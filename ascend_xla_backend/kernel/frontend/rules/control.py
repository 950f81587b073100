"""Calls, branches and loops. Loops stay loops."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_internals import type_of
from ascend_xla_backend.jax_types import JaxprLike, Shaped
from ascend_xla_backend.jaxprs import equations
from ascend_xla_backend.kernel.frontend.blocks import Block, dtype_name
from ascend_xla_backend.kernel.frontend.interpreter import Context, KernelValue, as_block, rule
from ascend_xla_backend.kernel.frontend.ranges import declare_counter
from ascend_xla_backend.kernel.frontend.refs import Ref
from ascend_xla_backend.kernel.frontend.rules.memory import scratch_ref
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Op
from ascend_xla_backend.program.control import Body, For, If, While
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.scalars import Index, Variable


@dataclass(frozen=True)
class Cell:
    """Where a loop's carry or a branch's result is kept: a variable, or the workspace."""

    dtype: str
    place: Variable | Ref

    @classmethod
    def like(cls, builder: Builder, aval: Shaped) -> "Cell":
        dtype = dtype_name(aval.dtype)
        place = scratch_ref(builder, aval) if aval.shape else builder.variable(dtype in FLOATS)
        return cls(dtype, place)

    def read(self, builder: Builder) -> Block:
        if isinstance(self.place, Ref):
            return self.place.load(builder)
        return Block.of(builder.snapshot(self.place), self.dtype)

    def write(self, builder: Builder, value: Block) -> None:
        if isinstance(self.place, Ref):
            self.place.store(builder, value)
        else:
            builder.assign(self.place, value.scalar(builder))


def _read(builder: Builder, cells: Sequence[Cell]) -> list[Block]:
    return [cell.read(builder) for cell in cells]


def _write(builder: Builder, cells: Sequence[Cell], values: Sequence[Block]) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.write(builder, value)


@rule("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
def call(context: Context, *operands: KernelValue, **params: Any) -> list[Block]:
    return context.evaluate(params.get("jaxpr") or params["call_jaxpr"], *operands)


@rule("run_scoped")
def run_scoped(context: Context, *operands: KernelValue, jaxpr: Jaxpr, **_: Any) -> list[Block]:
    """Runs a jaxpr on fresh scratch. The operands are the jaxpr's constants."""
    scratch = [scratch_ref(context.builder, type_of(name)) for name in jaxpr.invars]
    return context.evaluate(jaxpr, *scratch, constants=operands)


def _new_ref(builder: Builder, value: Block) -> Ref:
    ref = Ref.scratch(value.shape, value.dtype)
    ref.store(builder, value)
    return ref


@rule("run_state")
def run_state(
    context: Context,
    *operands: KernelValue,
    jaxpr: Jaxpr,
    is_initialized: Sequence[bool],
    **_: Any,
) -> list[KernelValue]:
    """Runs a jaxpr on refs that start as the operands, and returns what they end as."""
    builder = context.builder
    given = iter(operands)
    refs = []
    outer = set()  # the places of the operands that were refs already
    for place, name in enumerate(jaxpr.invars):
        value = next(given) if is_initialized[place] else scratch_ref(builder, type_of(name))
        if is_initialized[place] and isinstance(value, Ref):
            outer.add(place)
        refs.append(value if isinstance(value, Ref) else _new_ref(builder, value))
    context.evaluate(jaxpr, *refs)
    return [ref if place in outer else ref.load(builder) for place, ref in enumerate(refs)]


@rule("new_ref")
def new_ref(context: Context, value: Block, **_: Any) -> Ref:
    return _new_ref(context.builder, value)


@rule("empty_ref")
def empty_ref(context: Context, **_: Any) -> Ref:
    return scratch_ref(context.builder, context.result_types[0])


@rule("freeze")
def freeze(context: Context, ref: Ref) -> Block:
    return ref.load(context.builder)


@rule("cond")
def cond(
    context: Context, which: Block, *operands: KernelValue, branches: Sequence[JaxprLike], **_: Any
) -> list[Block]:
    builder = context.builder
    chosen = which.index(builder)
    if isinstance(chosen, int):
        return context.evaluate(branches[chosen], *operands)
    cells = [Cell.like(builder, result) for result in context.result_types]

    def branch(number: int) -> Body[Op]:
        return builder.region(
            lambda: _write(builder, cells, context.evaluate(branches[number], *operands))
        )

    statement = If(chosen, branch(1), branch(0))
    for number in range(2, len(branches)):
        statement = If(builder.index("eq", chosen, number), branch(number), (statement,))
    builder.append(statement)
    return _read(builder, cells)


@rule("scan")
def scan(
    context: Context, *operands: KernelValue, jaxpr: JaxprLike, length: int, **params: Any
) -> list[Block]:
    builder = context.builder
    results = context.result_types
    fixed, carried = jax_internals.scan_counts(params, len(operands))
    cells = [Cell.like(builder, result) for result in results[:carried]]
    arrays = [as_block(x) for x in operands[fixed:]]
    _write(builder, cells, arrays[:carried])
    inputs = [Ref.holding(builder, x) for x in arrays[carried:]]
    outputs = [scratch_ref(builder, result) for result in results[carried:]]
    counter = builder.integer_variable("i")
    declare_counter(builder, counter, length)
    position = [length - 1 - counter if params["reverse"] else counter]

    is_counted = carried and _counts_iterations(jaxpr, fixed)
    first = arrays[0].index(builder) if is_counted else 0

    def iteration() -> None:
        slices = [ref.select(builder, position).load(builder) for ref in inputs]
        carries = _read(builder, cells)
        if is_counted:  # so that addresses are seen to advance with the loop
            carries[0] = Block.of(first + counter, "i32")
        values = context.evaluate(jaxpr, *operands[:fixed], *carries, *slices)
        _write(builder, cells, values[:carried])
        for ref, value in zip(outputs, values[carried:], strict=True):
            ref.select(builder, position).store(builder, value)

    builder.append(For(counter, 0, length, 1, builder.region(iteration)))
    return [*_read(builder, cells), *(ref.load(builder) for ref in outputs)]


def _counts_iterations(body: JaxprLike, fixed: int) -> bool:
    """Whether a scan's first carry goes up by one each iteration, as `fori_loop`'s index does."""
    jaxpr, _ = jax_internals.open_jaxpr(body)
    carry = jaxpr.invars[fixed]
    return (type_of(carry).shape, type_of(carry).dtype) == ((), np.int32) and any(
        equation.primitive.name == "add"
        and equation.outvars[0] is jaxpr.outvars[0]
        and equation.invars[0] is carry
        and getattr(equation.invars[1], "val", None) == 1
        for equation in jaxpr.eqns
    )


def _is_fori_loop(condition: JaxprLike, body: JaxprLike, fixed: int) -> bool:
    """Whether a `while` counts its first carry up to its second, in iterations that can overlap."""
    if any(x.primitive.name in ("cond", "scan", "while") for x, _ in equations(body)):
        return False
    test, _ = jax_internals.open_jaxpr(condition)
    step, _ = jax_internals.open_jaxpr(body)
    if len(test.eqns) != 1 or len(test.invars) < 2:
        return False
    [less] = test.eqns
    compares = less.primitive.name == "lt" and all(map(is_, less.invars, test.invars))
    is_kept = step.outvars[1] is step.invars[fixed + 1]
    is_tested = test.outvars[0] is less.outvars[0]
    return compares and is_tested and is_kept and _counts_iterations(body, fixed)


@rule("while")
def while_(
    context: Context,
    *operands: KernelValue,
    cond_jaxpr: JaxprLike,
    cond_nconsts: int,
    body_jaxpr: JaxprLike,
    body_nconsts: int,
) -> list[Block]:
    builder = context.builder
    fixed = cond_nconsts + body_nconsts
    cells = [Cell.like(builder, result) for result in context.result_types]
    initial = [as_block(x) for x in operands[fixed:]]
    _write(builder, cells, initial)
    if not cond_nconsts and _is_fori_loop(cond_jaxpr, body_jaxpr, body_nconsts):
        first, stop = (x.index(builder) for x in initial[:2])
        counter = builder.integer_variable("i")
        declare_counter(builder, counter, stop - first)

        def counted_iteration() -> None:
            carries = [Block.of(first + counter, "i32"), *_read(builder, cells[1:])]
            _write(builder, cells, context.evaluate(body_jaxpr, *operands[:fixed], *carries))

        builder.append(For(counter, 0, stop - first, 1, builder.region(counted_iteration)))
        return _read(builder, cells)

    def test() -> Index:
        [goes_on] = context.evaluate(cond_jaxpr, *operands[:cond_nconsts], *_read(builder, cells))
        if goes_on.shape:
            raise AscendError(
                "its condition is an array, as under vmap.", fix="Loop on `.any()` of it."
            )
        return goes_on.index(builder)

    def iteration() -> None:
        carries = _read(builder, cells)
        values = context.evaluate(body_jaxpr, *operands[cond_nconsts:fixed], *carries)
        _write(builder, cells, values)

    head, condition = builder.region_with(test)
    builder.append(While(head, condition, builder.region(iteration)))
    return _read(builder, cells)
