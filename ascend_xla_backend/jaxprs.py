"""Walks a jaxpr through its nested calls, and names each operation that it meets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Literal

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import Source

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


@dataclass(frozen=True)
class Operation:
    """`path` counts equations through nested calls, as in "4.2", so every trace agrees on it."""

    path: str = ""
    name: str = "the function"
    source: Source | None = None
    traceback: Any = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"`{self.name}`" + (f" at {self.source}" if self.source else "")

    def inner(self, number: int, equation: Any) -> "Operation":
        """An equation inside JAX's own functions takes the line that called them."""
        path, name = f"{self.path}.{number}".lstrip("."), equation.primitive.name
        if source := jax_internals.source_of(equation):
            return Operation(path, name, source, equation.source_info.traceback)
        return Operation(path, name, self.source, self.traceback)


def interpret(
    closed: Any,
    arguments: Sequence[Any],
    apply: Callable[[Operation, Any, list[Any]], Sequence[Any]],
    constant: Callable[[Any, Any], Any],
    caller: Operation,
) -> list[Any]:
    """Calls `apply(operation, equation, operands)` for each equation that the results need.

    `constant(value, aval)` gives what stands for a literal or a closed-over array.
    """
    jaxpr, constants = jax_internals.open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= {x: constant(y, x.aval) for x, y in zip(jaxpr.constvars, constants, strict=True)}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [constant(x.val, x.aval) if isinstance(x, Literal) else values[x] for x in atoms]

    for number, equation in _live(jaxpr):
        operation, operands = caller.inner(number, equation), read(equation.invars)
        results: Sequence[Any]
        if operation.name in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = interpret(inner, operands, apply, constant, operation)
        else:
            results = apply(operation, equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _live(jaxpr: Any) -> list[tuple[int, Any]]:
    needed, live = {x for x in jaxpr.outvars if not isinstance(x, Literal)}, []
    for number, equation in reversed(list(enumerate(jaxpr.eqns))):
        if equation.effects or needed.intersection(equation.outvars):
            needed.update(x for x in equation.invars if not isinstance(x, Literal))
            live.append((number, equation))
    return live[::-1]
