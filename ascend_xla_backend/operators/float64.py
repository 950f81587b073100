"""Runs a traced function in float64 on XLA. It shares only the walk with the graph compiler."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import JaxprLike, Shaped
from ascend_xla_backend.jaxprs import Operation, interpret, nested_jaxprs, split_scan


def results_in_float64(closed: JaxprLike, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns a function's results, with every cast between floating-point types left out."""
    with jax.enable_x64(True):
        run = jax.jit(partial(_evaluate, closed, Operation()))
        return [np.asarray(x) for x in run(*map(_widened, arguments))]


def steps_in_float64(
    closed: JaxprLike, arguments: Sequence[np.ndarray]
) -> dict[Operation, list[np.ndarray]]:
    """Returns the results of each operation, in order. A scan is one operation."""
    steps = {}

    def apply(operation: Operation, equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        steps[operation] = list(_apply(operation, equation, operands))
        return steps[operation]

    with jax.enable_x64(True):
        interpret(closed, [*map(_widened, arguments)], apply, _constant, Operation())
        return {operation: [*map(np.asarray, results)] for operation, results in steps.items()}


def _is_float(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jnp.floating))


def _widened(x: Array | np.ndarray) -> Array:
    return jnp.asarray(x, np.float64 if _is_float(x.dtype) else None)


def _constant(value: ArrayLike, aval: Shaped) -> Array:
    return _widened(np.asarray(value, aval.dtype))


def _evaluate(closed: JaxprLike, caller: Operation, *arguments: Array) -> list[Array]:
    return interpret(closed, arguments, _apply, _constant, caller)


def _apply(operation: Operation, equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    primitive = equation.primitive
    params = equation.params
    if primitive.name == "scan":
        constants, initial, sequences = split_scan(params, operands)

        def iterate(state: list[Array], elements: list[Array]) -> tuple[list[Array], list[Array]]:
            results = _evaluate(params["jaxpr"], operation, *constants, *state, *elements)
            return results[: len(state)], results[len(state) :]

        state, stacked = lax.scan(iterate, initial, sequences, params["length"], params["reverse"])
        return [*state, *stacked]
    if primitive.name == "cond":
        branches = [partial(_evaluate, branch, operation) for branch in params["branches"]]
        return list(lax.switch(operands[0], branches, *operands[1:]))
    if equation.effects or nested_jaxprs(equation):
        raise AscendError(
            f"`{operation.name}` cannot be part of an operator.",
            operation.source,
            fix="Write it with other primitives.",
        )
    widened = {key: np.dtype(np.float64) for key, value in params.items() if _is_float(value)}
    results = primitive.bind(*operands, **params | widened)
    return list(results) if primitive.multiple_results else [results]
