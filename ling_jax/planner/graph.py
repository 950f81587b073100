"""Flattens one rank's jaxpr into a list of operations on arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal

from jax.extend import core

from ascend_xla_backend.jax_internals import open_jaxpr, scan_counts
from ling_jax.errors import LingError

# Weights and caches are persistent: they outlive the step. An index depends only on the ragged
# batch and on constants, so every layer shares it. Anything else is an activation.
Role = Literal["persistent", "index", "activation"]

_VIEWS = ("reshape", "squeeze", "bitcast_convert_type", "stop_gradient", "copy", "reshard")


@dataclass(frozen=True, eq=False)
class Value:
    """An array in the flattened graph. Only its size and its role are tracked."""

    size: int  # in bytes
    role: Role
    origin: "Origin | None" = None  # set only for an index that is computed
    constant: Any = None


@dataclass(frozen=True, eq=False)
class Origin:
    """How an index is computed: it is result `number` of an equation over `inputs`.

    With no equation, it is the slice of its one input that a loop's middle iteration takes.
    """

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
    """One equation of the jaxpr, with the values that it reads and writes."""

    equation: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: str  # the named scopes that it was traced in, joined by slashes
    call: Call | None  # the innermost jitted function that it is in
    trip_count: int = 1  # the product over the loops around it

    @property
    def name(self) -> str:
        """The name of the equation's primitive."""
        return self.equation.primitive.name


def size_of(aval: Any) -> int:
    """Returns the bytes of an abstract value."""
    return math.prod(aval.shape) * aval.dtype.itemsize


def flatten(jaxpr: Any, inputs: Sequence[Value]) -> tuple[list[Node], list[Value]]:
    """Returns a jaxpr's operations in order, and its results.

    Views, and arithmetic on indices, are free and so are left out.
    """
    nodes: list[Node] = []
    results = _inline(jaxpr, inputs, "", None, nodes)
    return nodes, results


def _inline(
    closed: Any, inputs: Sequence[Value], scope: str, call: Call | None, nodes: list[Node]
) -> list[Value]:
    """Appends the operations of a jaxpr to `nodes`, and returns its results."""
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
        name = equation.primitive.name
        params = equation.params
        operands = read(equation.invars)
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
            raise LingError(
                f"The planner cannot count the iterations of a `{name}` outside a kernel."
            )
        else:
            results = _results(equation, operands)
            nodes.append(Node(equation, operands, results, inside, call))
        values.update(zip(equation.outvars, results, strict=True))
    return list(read(jaxpr.outvars))


def _inline_map(loop: Node, nodes: list[Node]) -> tuple[Value, ...]:
    """Inlines a scan that carries nothing. Its middle iteration represents all of them.

    One node slices the scanned inputs before the body, and another stacks the results after it.
    """
    params = loop.equation.params
    trip_count = params["length"]
    constant_count, _ = scan_counts(params, len(loop.inputs))
    constants = loop.inputs[:constant_count]
    scanned = loop.inputs[constant_count:]
    slices = tuple(Value(x.size // trip_count, x.role, Origin(None, (x,))) for x in scanned)
    body: list[Node] = []
    body_results = _inline(params["jaxpr"], constants + slices, loop.scope, loop.call, body)
    results = _results(loop.equation, loop.inputs)
    nodes.append(replace(loop, inputs=scanned, outputs=slices))
    nodes += (replace(node, trip_count=node.trip_count * trip_count) for node in body)
    nodes.append(replace(loop, inputs=tuple(body_results), outputs=results))
    return results


def _results(equation: Any, operands: Sequence[Value]) -> tuple[Value, ...]:
    """Returns an equation's results. One that updates a cache in place is persistent too."""
    roles: list[Role] = ["activation"] * len(equation.outvars)
    in_place = equation.params.get("input_output_aliases", ())
    if equation.primitive.name.startswith("scatter"):
        in_place = [(0, 0)]
    for operand, result in in_place:
        if operands[operand].role == "persistent":  # caches are donated
            roles[result] = "persistent"
    return tuple(Value(size_of(x.aval), y) for x, y in zip(equation.outvars, roles, strict=True))
