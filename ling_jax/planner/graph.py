"""A rank's jaxpr as one flat list of operations on arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal

from jax.extend import core

from ascend_xla_backend.jax_internals import open_jaxpr, scan_counts
from ling_jax.errors import LingError

# Weights and caches, which outlive the step; what follows from its rows and constants alone, which
# every layer shares; or anything else.
Role = Literal["held", "index", "activation"]

_VIEWS = ("reshape", "squeeze", "bitcast_convert_type", "stop_gradient", "copy", "reshard")


@dataclass(frozen=True, eq=False)
class Value:
    size: int  # in bytes
    role: Role
    origin: "Origin | None" = None  # of an index that is computed
    constant: Any = None


@dataclass(frozen=True, eq=False)
class Origin:
    """Result `number` of an equation. With none, it is what a loop's middle turn takes."""

    equation: Any
    inputs: tuple[Value, ...]
    number: int = 0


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
    turns: int = 1  # of the loops around it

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
    jaxpr, constants = open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for x, constant in zip_longest(jaxpr.constvars, constants):
        values[x] = Value(size_of(x.aval), "index", constant=constant)

    def read(atoms: Sequence[Any]) -> tuple[Value, ...]:
        return tuple(
            Value(0, "index", constant=x.val) if isinstance(x, core.Literal) else values[x]
            for x in atoms
        )

    for equation in jaxpr.eqns:
        name, params, operands = equation.primitive.name, equation.params, read(equation.invars)
        inside = f"{scope}/{equation.source_info.name_stack}"
        results: Sequence[Value]
        if name in _VIEWS:
            results = operands
        elif name == "jit":
            results = _inline(params["jaxpr"], operands, inside, Call(equation, operands), nodes)
        elif all(x.role == "index" for x in operands):
            results = [
                Value(size_of(x.aval), "index", Origin(equation, operands, number))
                for number, x in enumerate(equation.outvars)
            ]
        elif name == "custom_jvp_call":
            results = _inline(params["call_jaxpr"], operands, inside, call, nodes)
        elif params.get("branches_platforms"):  # the last is for any platform but those named
            results = _inline(params["branches"][-1], operands[1:], inside, call, nodes)
        elif name == "scan" and not scan_counts(params, len(operands))[1]:
            results = _inline_map(Node(equation, operands, (), inside, call), nodes)
        elif name in ("while", "scan", "cond"):
            raise LingError(f"The planner cannot count the turns of a `{name}` outside a kernel.")
        else:
            results = _results(equation, operands)
            nodes.append(Node(equation, operands, results, inside, call))
        values.update(zip(equation.outvars, results, strict=True))
    return list(read(jaxpr.outvars))


def _inline_map(loop: Node, nodes: list[Node]) -> tuple[Value, ...]:
    """A loop that carries nothing: its middle turn stands for all, between a cut and a join."""
    params = loop.equation.params
    fixed, _ = scan_counts(params, len(loop.inputs))
    whole = loop.inputs[fixed:]
    pieces = tuple(Value(x.size // params["length"], x.role, Origin(None, (x,))) for x in whole)
    body: list[Node] = []
    ends = _inline(params["jaxpr"], loop.inputs[:fixed] + pieces, loop.scope, loop.call, body)
    results = _results(loop.equation, loop.inputs)
    nodes.append(replace(loop, inputs=whole, outputs=pieces))
    nodes += (replace(node, turns=node.turns * params["length"]) for node in body)
    nodes.append(replace(loop, inputs=tuple(ends), outputs=results))
    return results


def _results(equation: Any, operands: Sequence[Value]) -> tuple[Value, ...]:
    roles: list[Role] = ["activation"] * len(equation.outvars)
    in_place = equation.params.get("input_output_aliases", ())
    if equation.primitive.name.startswith("scatter"):
        in_place = [(0, 0)]
    for operand, result in in_place:
        if operands[operand].role == "held":  # caches are donated
            roles[result] = "held"
    return tuple(Value(size_of(x.aval), y) for x, y in zip(equation.outvars, roles, strict=True))
