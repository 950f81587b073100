"""A traced function in float64, by XLA. It shares nothing with the tiler but the walk."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jaxprs import Operation, interpret


def results_in_float64(closed: Any, arguments: Sequence[Any]) -> list[np.ndarray]:
    """Every cast between floating-point types is left out."""
    with jax.enable_x64(True):
        run = jax.jit(partial(_evaluate, closed, Operation()))
        return [np.asarray(x) for x in run(*map(_widened, arguments))]


def steps_in_float64(closed: Any, arguments: Sequence[Any]) -> dict[Operation, list[Any]]:
    """The results of each operation, in order. A scan is one operation."""
    steps = {}

    def apply(operation: Operation, equation: Any, operands: list[Any]) -> Sequence[Any]:
        steps[operation] = list(_apply(operation, equation, operands))
        return steps[operation]

    with jax.enable_x64(True):
        interpret(closed, [*map(_widened, arguments)], apply, _constant, Operation())
        return {operation: [*map(np.asarray, results)] for operation, results in steps.items()}


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jnp.floating))


def _widened(x: Any) -> Any:
    return jnp.asarray(x, np.float64 if _is_float(x.dtype) else None)


def _constant(value: Any, aval: Any) -> Any:
    return _widened(np.asarray(value, aval.dtype))


def _evaluate(closed: Any, caller: Operation, *arguments: Any) -> list[Any]:
    return interpret(closed, arguments, _apply, _constant, caller)


def _apply(operation: Operation, equation: Any, operands: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "scan":
        fixed, carried = jax_internals.scan_counts(params, len(operands))

        def turn(state: list[Any], elements: list[Any]) -> tuple[list[Any], list[Any]]:
            results = _evaluate(params["jaxpr"], operation, *operands[:fixed], *state, *elements)
            return results[:carried], results[carried:]

        initial, inputs = operands[fixed : fixed + carried], operands[fixed + carried :]
        state, stacked = lax.scan(turn, initial, inputs, params["length"], params["reverse"])
        return [*state, *stacked]
    if primitive.name == "cond":
        branches = [partial(_evaluate, branch, operation) for branch in params["branches"]]
        return list(lax.switch(operands[0], branches, *operands[1:]))
    if equation.effects or any(True for _ in jaxprs_in_params(params)):
        raise AscendError(
            f"`{operation.name}` cannot be part of an operator. Write it with other primitives.",
            operation.source,
        )
    widened = {key: np.dtype(np.float64) for key, value in params.items() if _is_float(value)}
    results = primitive.bind(*operands, **params | widened)
    return list(results) if primitive.multiple_results else [results]
