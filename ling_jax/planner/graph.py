"""A rank's jaxpr as one flat list of operations on arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jax.extend import core

from ascend_xla_backend.jax_internals import open_jaxpr
from ling_jax.errors import LingError

# Weights and caches, which outlive the step; what follows from its rows and constants alone, which
# every layer shares; or anything else.
Role = Literal["held", "index", "activation"]

_VIEWS = ("reshape", "squeeze", "bitcast_convert_type", "stop_gradient", "copy", "reshard")


@dataclass(frozen=True, eq=False)
class Value:
    size: int  # in bytes
    role: Role


@dataclass(frozen=True, eq=False)
class Call:
    """An operation of `ling_jax.kernels`: a jitted function that launches kernels."""

    equation: Any
    inputs: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Node:
    equation: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: str  # the named scopes that it was traced in, joined by slashes
    call: Call | None  # the innermost jitted function that it is in

    @property
    def name(self) -> str:
        return self.equation.primitive.name


def size_of(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize


def flatten(jaxpr: Any, inputs: Sequence[Value]) -> tuple[list[Node], list[Value]]:
    """Its operations in order, and its results. Views, and arithmetic on indices, are free."""
    nodes: list[Node] = []
    return nodes, _inline(jaxpr, inputs, "", None, nodes)


def _inline(
    closed: Any, inputs: Sequence[Value], scope: str, call: Call | None, nodes: list[Node]
) -> list[Value]:
    jaxpr, _ = open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values.update({x: Value(size_of(x.aval), "index") for x in jaxpr.constvars})

    def read(atoms: Sequence[Any]) -> tuple[Value, ...]:
        return tuple(Value(0, "index") if isinstance(x, core.Literal) else values[x] for x in atoms)

    for equation in jaxpr.eqns:
        name, params, operands = equation.primitive.name, equation.params, read(equation.invars)
        inside = f"{scope}/{equation.source_info.name_stack}"
        results: Sequence[Value]
        if name in _VIEWS:
            results = operands
        elif all(x.role == "index" for x in operands):
            results = [Value(size_of(x.aval), "index") for x in equation.outvars]
        elif name == "jit":
            results = _inline(params["jaxpr"], operands, inside, Call(equation, operands), nodes)
        elif name == "custom_jvp_call":
            results = _inline(params["call_jaxpr"], operands, inside, call, nodes)
        elif params.get("branches_platforms"):  # the last is for any platform but those named
            results = _inline(params["branches"][-1], operands[1:], inside, call, nodes)
        elif name in ("while", "scan", "cond"):
            raise LingError(f"The planner cannot count the turns of a `{name}` outside a kernel.")
        else:
            results = _results(equation, operands)
            nodes.append(Node(equation, operands, results, inside, call))
        values.update(zip(equation.outvars, results, strict=True))
    return list(read(jaxpr.outvars))


def _results(equation: Any, operands: Sequence[Value]) -> tuple[Value, ...]:
    roles: list[Role] = ["activation"] * len(equation.outvars)
    in_place = equation.params.get("input_output_aliases", ())
    if equation.primitive.name.startswith("scatter"):
        in_place = [(0, 0)]
    for operand, result in in_place:
        if operands[operand].role == "held":  # caches are donated
            roles[result] = "held"
    return tuple(Value(size_of(x.aval), y) for x, y in zip(equation.outvars, roles, strict=True))
