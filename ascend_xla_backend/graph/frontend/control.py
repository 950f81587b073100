"""Translates a `while_loop` or a `cond` whose bodies are plans of their own."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ascend_xla_backend.graph.ir.builder import NodeBuilder, new_dimensions
from ascend_xla_backend.graph.ir.nodes import Body, Control, ControlNode, Node
from ascend_xla_backend.jax_types import Params, Shaped
from ascend_xla_backend.jaxprs import evaluate


def _loop(params: Params, bodies: Sequence[Body], operands: Sequence[Array]) -> list[Array]:
    holds, iterate = bodies
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    return lax.while_loop(
        lambda carries: holds([*operands[:body_start], *carries])[0],
        lambda carries: iterate([*operands[body_start:carry_start], *carries]),
        list(operands[carry_start:]),
    )


def _branch(bodies: Sequence[Body], operands: Sequence[Array]) -> list[Array]:
    """Runs `lax.switch` without its clamp, since the index is in range and XLA must not compute."""

    def apply(equation: JaxprEqn, given: list[Array]) -> Sequence[Array]:
        if equation.primitive is lax.clamp_p:
            return given[1:2]
        results = equation.primitive.bind(*given, **equation.params)
        return results if equation.primitive.multiple_results else [results]

    switch = jax.make_jaxpr(lambda which, *given: lax.switch(which, bodies, given))(*operands)
    return evaluate(switch, operands, apply, lambda value, _: jnp.asarray(value))


def as_control(
    builder: NodeBuilder, params: Params, operands: Sequence[Node], types: Sequence[Shaped]
) -> list[Node]:
    """Returns the results of a `cond` or a `while` with these parameters."""
    if "branches" in params:
        control = Control(builder.operation, tuple(operands), params["branches"], _branch)
    else:
        bodies = params["cond_jaxpr"], params["body_jaxpr"]
        control = Control(builder.operation, tuple(operands), bodies, partial(_loop, params))
    for aval in types:
        fields = builder.fields([], new_dimensions(aval.shape), aval.dtype)
        control.results.append(ControlNode(*fields, control))
    return list(control.results)
