"""Walks jaxprs. Everything outside the kernel frontend that interprets one is built on `evaluate`.

`evaluate` runs one jaxpr over values of any type. `interpret` also inlines calls, skips dead
equations, and names each operation. `equations` only lists them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.typing import ArrayLike

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import Source
from ascend_xla_backend.jax_internals import open_jaxpr, type_of
from ascend_xla_backend.jax_types import JaxprLike, Params

_Value = TypeVar("_Value")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


def evaluate(
    closed: JaxprLike,
    arguments: Sequence[_Value],
    apply: Callable[[JaxprEqn, list[_Value]], Sequence[_Value]],
    constant: Callable[[ArrayLike, ShapedArray], _Value],
    *,
    skip_dead: bool = False,
) -> list[_Value]:
    """Runs a jaxpr's equations in order, and returns its results.

    Args:
        arguments: A value for each of `inputs_of(closed)`.
        apply: Gives an equation's results from its operands. It recurses if it wants to.
        constant: Gives the value that stands for a literal or a closed-over array.
        skip_dead: Whether to leave out equations that have no effect and that no result needs.
    """
    jaxpr, constants = open_jaxpr(closed)
    values = dict(zip(inputs_of(closed), arguments, strict=True))
    for variable, array in zip(jaxpr.constvars, constants, strict=False):
        values[variable] = constant(array, type_of(variable))

    def read(atom: Var | Literal) -> _Value:
        return constant(atom.val, type_of(atom)) if isinstance(atom, Literal) else values[atom]

    for equation in _live_equations(jaxpr) if skip_dead else jaxpr.eqns:
        results = apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def inputs_of(closed: JaxprLike) -> list[Var]:
    """Returns the variables that a caller binds: any constants that it lacks, then its inputs."""
    jaxpr, constants = open_jaxpr(closed)
    return [*jaxpr.constvars[len(constants) :], *jaxpr.invars]


@dataclass(frozen=True)
class Operation:
    """One equation of a user's function, as messages name it.

    `path` counts equations through nested calls, as in "4.2", so every trace agrees on it.
    """

    path: str = ""
    name: str = "the function"
    source: Source | None = None
    traceback: jax_internals.Traceback | None = field(default=None, compare=False, repr=False)
    scope: str = field(default="", compare=False)  # the `jax.named_scope`s round it, as "a/b"

    def __str__(self) -> str:
        return f"`{self.name}`" + (f" at {self.source}" if self.source else "")

    def inner(self, number: int, equation: JaxprEqn) -> "Operation":
        """Names an equation inside this one. One in JAX's own code takes its caller's line."""
        path = f"{self.path}.{number}".lstrip(".")
        name = equation.primitive.name
        scope = f"{self.scope}/{equation.source_info.name_stack}".strip("/")
        if source := jax_internals.source_of(equation):
            return Operation(path, name, source, equation.source_info.traceback, scope)
        return Operation(path, name, self.source, self.traceback, scope)


def interpret(
    closed: JaxprLike,
    arguments: Sequence[_Value],
    apply: Callable[[Operation, JaxprEqn, list[_Value]], Sequence[_Value]],
    constant: Callable[[ArrayLike, ShapedArray], _Value],
    caller: Operation,
) -> list[_Value]:
    """Evaluates the live equations of a jaxpr, inlining calls, and gives `apply` their names."""
    jaxpr, _ = open_jaxpr(closed)
    numbers = {id(equation): number for number, equation in enumerate(jaxpr.eqns)}

    def inline_or_apply(equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        operation = caller.inner(numbers[id(equation)], equation)
        if callee := callee_of(equation):
            return interpret(callee, operands, apply, constant, operation)
        return apply(operation, equation, operands)

    return evaluate(closed, arguments, inline_or_apply, constant, skip_dead=True)


def callee_of(equation: JaxprEqn) -> JaxprLike | None:
    """Returns the jaxpr that an equation just calls, as `jit` and `custom_jvp_call` do."""
    if equation.primitive.name not in _CALLS:
        return None
    callee: JaxprLike = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return callee


def nested_jaxprs(equation: JaxprEqn) -> list[JaxprLike]:
    """Returns the jaxprs among an equation's parameters, with their constants."""
    found: list[JaxprLike] = []
    for value in equation.params.values():
        candidates = value if isinstance(value, tuple) else (value,)
        found += (x for x in candidates if isinstance(x, Jaxpr | ClosedJaxpr))
    return found


def equations(
    closed: JaxprLike,
    inside: Callable[[JaxprEqn], Iterable[JaxprLike]] = nested_jaxprs,
    repeats: int = 1,
) -> Iterator[tuple[JaxprEqn, int]]:
    """Yields every equation at any depth, with the product of the lengths of the scans round it.

    `inside` gives the jaxprs of an equation that are to be entered.
    """
    jaxpr, _ = open_jaxpr(closed)
    for equation in jaxpr.eqns:
        yield equation, repeats
        for nested in inside(equation):
            yield from equations(nested, inside, repeats * equation.params.get("length", 1))


class ScanOperands(NamedTuple, Generic[_Value]):
    """A scan's operands, by their role."""

    constants: list[_Value]
    carries: list[_Value]
    sequences: list[_Value]  # each iteration takes one slice of these


def split_scan(params: Params, operands: list[_Value]) -> ScanOperands[_Value]:
    """Sorts the operands of a scan with these parameters."""
    constants, carries = jax_internals.scan_counts(params, len(operands))
    end = constants + carries
    return ScanOperands(operands[:constants], operands[constants:end], operands[end:])


def scan_as_while(params: Params, operands: Sequence[Array]) -> list[Array]:
    """Computes a scan with these parameters as a `while_loop` that slices and updates in place."""
    constants, initial, sequences = split_scan(params, list(operands))
    length = params["length"]
    body = jaxpr_as_fun(params["jaxpr"])
    stacked = params["jaxpr"].out_avals[len(initial) :]
    stacks = [jnp.zeros((length, *x.shape), x.dtype) for x in stacked]
    State = tuple[Array, list[Array], list[Array]]

    def iterate(state: State) -> State:
        count, carries, stacks = state
        time = length - 1 - count if params["reverse"] else count
        at = {"index": time, "axis": 0, "allow_negative_indices": False}
        elements = [lax.dynamic_index_in_dim(x, keepdims=False, **at) for x in sequences]
        results = body(*constants, *carries, *elements)
        pairs = zip(stacks, results[len(carries) :], strict=True)
        stacks = [lax.dynamic_update_index_in_dim(stack, y, **at) for stack, y in pairs]
        return count + 1, results[: len(carries)], stacks

    if length:
        with jax.disable_jit(False):
            start = jnp.zeros((), jnp.int32), initial, stacks
            _, initial, stacks = lax.while_loop(lambda state: state[0] < length, iterate, start)
    return [*initial, *stacks]


def while_any(params: Params, operands: Sequence[Array]) -> list[Array]:
    """Computes a `while_loop` whose condition is an array, as `vmap` leaves it, by one that is not.

    It goes on while any element holds, and the others keep their carries.
    """
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    def holds(carries: list[Array]) -> Array:
        condition: Array
        [condition] = jaxpr_as_fun(params["cond_jaxpr"])(*operands[:body_start], *carries)
        return condition

    def iterate(carries: list[Array]) -> list[Array]:
        goes_on = holds(carries)
        updates = jaxpr_as_fun(params["body_jaxpr"])(*operands[body_start:carry_start], *carries)
        return [
            lax.select(lax.broadcast_in_dim(goes_on, old.shape, range(goes_on.ndim)), new, old)
            for new, old in zip(updates, carries, strict=True)
        ]

    return lax.while_loop(lambda x: holds(x).any(), iterate, list(operands[carry_start:]))


def _live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    needed = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    live = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
            live.append(equation)
    return live[::-1]
