"""Verifies a schedule: its Programs with the checker, and its numbers against a reference."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ascend_xla_backend.calls import tally
from ascend_xla_backend.checker.check import check
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.hook import emulate
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.runtime.emulator.launch import faults_as_errors
from ascend_xla_backend.tuning.space import Schedule
from ascend_xla_backend.tuning.sweep import Problem


def with_values(arguments: Sequence[PyTree]) -> Sequence[PyTree]:
    """Replaces each argument that is only a shape with a standard normal array."""
    random = np.random.default_rng(0)

    def draw(x: ArrayLike | jax.ShapeDtypeStruct) -> ArrayLike:
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise AscendError(
                f"Values cannot be made up for an array of {x.dtype}.", fix="Give them."
            )
        return jnp.asarray(random.standard_normal(x.shape, np.float32), x.dtype)

    return jax.tree.map(draw, arguments)


def default_tolerance(*trees: PyTree) -> float:
    """Returns the tolerance that suits the narrowest floating-point type in these arrays."""
    dtypes = {jax.typeof(x).dtype.name for x in jax.tree.leaves(trees)}
    return 2e-2 if dtypes & {"bfloat16", "float16"} else 1e-4


def verify(problem: Problem, schedule: Schedule, expected: PyTree, tolerance: float) -> float:
    """Returns a schedule's error, with the pipes in a random order.

    It raises an AscendError if the checker refuses a Program, or the error is over the tolerance.
    """
    for call, _ in tally(problem.trace(schedule)):
        program = compile_call(*call)
        for diagnostic in check(program, problem.scalars_of(program)):
            if diagnostic.severity == "error":
                raise AscendError(f"the checker refuses it: {diagnostic}")
    with emulate(problem.chip, shuffle=0), faults_as_errors():
        run = jax.jit(partial(problem.function, **schedule))
        actual = jax.block_until_ready(run(*problem.arguments))
    results = jax.tree.leaves(actual)
    references = jax.tree.leaves(expected)
    shapes = [[np.shape(x) for x in arrays] for arrays in (results, references)]
    if shapes[0] != shapes[1]:
        raise AscendError(f"its results have shapes {shapes[0]}, and the reference's {shapes[1]}.")
    error = max(map(relative_error, results, references), default=0.0)
    if error > tolerance:
        raise AscendError(
            f"it is off the reference by {error:.2g}; the tolerance is {tolerance:g}."
        )
    return error


def relative_error(actual: Array | np.ndarray, expected: Array | np.ndarray) -> float:
    """Returns the largest difference over the largest expected value.

    Integers and values that are not finite must match exactly, or the error is infinite.
    """
    is_float = jnp.issubdtype(actual.dtype, jnp.floating)
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    inexact = np.isfinite(actual) & np.isfinite(expected) & is_float
    if not np.array_equal(actual[~inexact], expected[~inexact], equal_nan=True):
        return np.inf
    actual = actual[inexact]
    expected = expected[inexact]
    return float(abs(actual - expected).max(initial=0) / (abs(expected).max(initial=0) or 1))
