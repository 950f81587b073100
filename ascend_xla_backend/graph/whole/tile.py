"""Replaces each region of a function with the kernels that the tiler generates for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Literal, Var

from ascend_xla_backend.graph.whole.dataflow import (
    Dataflow,
    Op,
    Origin,
    Plain,
    Switch,
    Value,
    View,
    While,
    all_ops,
)
from ascend_xla_backend.graph.whole.flatten import Facts, Flattener, Shared, new_value, shape_of
from ascend_xla_backend.graph.whole.regions import Region, regions_and_barriers
from ascend_xla_backend.jax_internals import in_scope, open_jaxpr

Generate = Callable[[Region], ClosedJaxpr]  # gives a jaxpr of kernels that computes a region


def first_untiled(dataflow: Dataflow) -> Plain | None:
    """Returns an operation that is neither in a kernel nor a view, if there is one."""
    return next((op for op in all_ops(dataflow) if type(op) is Plain), None)


def all_regions(dataflow: Dataflow) -> list[Region]:
    """Returns the regions at any depth."""
    bodies = [dataflow, *(body for op in all_ops(dataflow) for body in op.bodies)]
    return [x for body in bodies for x in regions_and_barriers(body) if isinstance(x, Region)]


def tile(dataflow: Dataflow, shared: Shared, generate: Generate) -> Dataflow:
    """Returns the same function with kernels in the place of its plain operations."""
    flattener = Flattener(shared)
    views = {op.results[0]: op for op in dataflow.ops if isinstance(op, View)}
    renamed: dict[Value, Value] = {}

    def find(value: Value) -> Value:
        if value in views and value not in renamed:
            repeat(views[value])
        return renamed.get(value, value)

    def repeat(op: Op) -> None:
        results = tuple(map(new_value, op.results))
        new = replace(op, operands=tuple(map(find, op.operands)), results=results)
        bodies = tuple(tile(body, shared, generate) for body in op.bodies)
        if isinstance(new, While):
            new.condition, new.body = bodies
        elif isinstance(new, Switch):
            new.cases = bodies
        renamed.update(zip(op.results, flattener.add(new), strict=True))

    for item in regions_and_barriers(dataflow):
        if isinstance(item, Region):
            inputs = list(map(find, item.inputs))
            locate = partial(_origin_in, item.ops)
            results = flattener.inline(generate(item), inputs, item.ops[-1].origin, locate)
            renamed.update(zip(item.outputs, results, strict=True))
        else:
            repeat(item)
    return flattener.finish(dataflow.arguments, list(map(find, dataflow.results)))


def as_jaxpr(region: Region) -> ClosedJaxpr:
    """Returns a region as a jaxpr. Each equation's named scope is its number."""
    empty = jax.make_jaxpr(lambda *_: ())(*map(shape_of, region.inputs))
    jaxpr, _ = open_jaxpr(empty)
    variables = dict(zip(region.inputs, jaxpr.invars, strict=True))

    def atom(value: Value) -> Var | Literal:
        if value in variables:
            return variables[value]
        assert value.constant is not None
        return Literal(value.constant[()], ShapedArray((), value.dtype))

    equations = []
    for number, op in enumerate(region.ops):
        operands = list(map(atom, op.operands))
        results = [Var(ShapedArray(x.shape, x.dtype)) for x in op.results]
        variables.update(zip(op.results, results, strict=True))
        equation = op.equation.replace(invars=operands, outvars=results)
        equations.append(in_scope(equation, str(number), op.origin.traceback))
    return ClosedJaxpr(jaxpr.replace(eqns=equations, outvars=list(map(atom, region.outputs))), ())


def _origin_in(ops: Sequence[Plain], caller: Origin, facts: Facts) -> Origin:
    """Returns the origin of the operation for which the tiler generated an equation."""
    number, _, _ = facts.origin.scope.partition("/")
    return ops[int(number)].origin if number.isdigit() else caller
