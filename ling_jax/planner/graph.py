"""Flattens one rank's jaxpr into a list of operations on arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var
from jax.extend.core import Literal as JaxprLiteral
from jax.typing import ArrayLike

from ascend_xla_backend.jax_internals import type_of
from ascend_xla_backend.jax_types import JaxprLike
from ascend_xla_backend.jaxprs import evaluate, inputs_of, split_scan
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
    constant: ArrayLike | None = None


@dataclass(frozen=True, eq=False)
class Origin:
    """How an index is computed: it is result `number` of an equation over `inputs`.

    With no equation, it is the slice of its one input that a loop's middle iteration takes.
    """

    equation: JaxprEqn | None
    inputs: tuple[Value, ...]
    number: int = 0


@dataclass(frozen=True, eq=False)
class Call:
    """An operation of `ling_jax.kernels`: a jitted function that launches kernels."""

    equation: JaxprEqn
    inputs: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """One equation of the jaxpr, with the values that it reads and writes."""

    equation: JaxprEqn
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: str  # the named scopes that it was traced in, joined by slashes
    call: Call | None  # the innermost jitted function that it is in
    trip_count: int = 1  # the product over the loops around it

    @property
    def name(self) -> str:
        """The name of the equation's primitive."""
        return self.equation.primitive.name


def size_of(atom: Var | JaxprLiteral) -> int:
    """Returns the bytes of one of a jaxpr's values."""
    aval = type_of(atom)
    return math.prod(aval.shape) * aval.dtype.itemsize


def flatten(jaxpr: JaxprLike, inputs: Sequence[Value]) -> tuple[list[Node], list[Value]]:
    """Returns a jaxpr's operations in order, and its results.

    Views, and arithmetic on indices, are free and so are left out.
    """
    nodes: list[Node] = []
    results = _inline(jaxpr, inputs, "", None, nodes)
    return nodes, results


def _inline(
    closed: JaxprLike, inputs: Sequence[Value], scope: str, call: Call | None, nodes: list[Node]
) -> list[Value]:
    """Appends the operations of a jaxpr to `nodes`, and returns its results."""

    def apply(equation: JaxprEqn, given: list[Value]) -> Sequence[Value]:
        name = equation.primitive.name
        params = equation.params
        operands = tuple(given)
        inside = f"{scope}/{equation.source_info.name_stack}"
        if name in _VIEWS:
            return operands
        if name == "jit":
            return _inline(params["jaxpr"], operands, inside, Call(equation, operands), nodes)
        if all(x.role == "index" for x in operands):
            return [
                Value(size_of(x), "index", Origin(equation, operands, number))
                for number, x in enumerate(equation.outvars)
            ]
        if name == "custom_jvp_call":
            return _inline(params["call_jaxpr"], operands, inside, call, nodes)
        if params.get("branches_platforms"):  # the last is for any platform but those named
            return _inline(params["branches"][-1], operands[1:], inside, call, nodes)
        if name == "scan" and not split_scan(params, given).carries:
            return _inline_map(Node(equation, operands, (), inside, call), nodes)
        if name in ("while", "scan", "cond"):
            raise LingError(
                f"The planner cannot count the iterations of a `{name}` outside a kernel."
            )
        results = _results(equation, operands)
        nodes.append(Node(equation, operands, results, inside, call))
        return results

    # Constants that a traced function closed over may have become its leading inputs.
    unbound = inputs_of(closed)[: len(inputs_of(closed)) - len(inputs)]
    arguments = [*(Value(size_of(x), "index") for x in unbound), *inputs]
    return evaluate(closed, arguments, apply, _constant)


def _constant(array: ArrayLike, aval: ShapedArray) -> Value:
    """A scalar is part of the instruction that uses it, and so takes no memory."""
    return Value(aval.size * aval.dtype.itemsize if aval.shape else 0, "index", constant=array)


def _inline_map(loop: Node, nodes: list[Node]) -> tuple[Value, ...]:
    """Inlines a scan that carries nothing. Its middle iteration represents all of them.

    One node slices the scanned inputs before the body, and another stacks the results after it.
    """
    params = loop.equation.params
    trip_count = params["length"]
    constants, _, scanned = map(tuple, split_scan(params, list(loop.inputs)))
    slices = tuple(Value(x.size // trip_count, x.role, Origin(None, (x,))) for x in scanned)
    body: list[Node] = []
    body_results = _inline(params["jaxpr"], constants + slices, loop.scope, loop.call, body)
    results = _results(loop.equation, loop.inputs)
    nodes.append(replace(loop, inputs=scanned, outputs=slices))
    nodes += (replace(node, trip_count=node.trip_count * trip_count) for node in body)
    nodes.append(replace(loop, inputs=tuple(body_results), outputs=results))
    return results


def _results(equation: JaxprEqn, operands: Sequence[Value]) -> tuple[Value, ...]:
    """Returns an equation's results. One that updates a cache in place is persistent too."""
    roles: list[Role] = ["activation"] * len(equation.outvars)
    in_place = equation.params.get("input_output_aliases", ())
    if equation.primitive.name.startswith("scatter"):
        in_place = [(0, 0)]
    for operand, result in in_place:
        if operands[operand].role == "persistent":  # caches are donated
            roles[result] = "persistent"
    return tuple(Value(size_of(x), y) for x, y in zip(equation.outvars, roles, strict=True))
