"""Verifies a schedule: its Programs with the checker, and its numbers against a reference."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike

from ascend_xla_backend.calls import tally
from ascend_xla_backend.checker.check import check_program
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.hook import emulate, on_device
from ascend_xla_backend.jax_types import Function, JaxprLike, PyTree
from ascend_xla_backend.jaxprs import equations
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.runtime.emulator.launch import faults_as_errors
from ascend_xla_backend.tuning.space import Schedule
from ascend_xla_backend.tuning.sweep import Problem

_RANKING = ("argmax", "argmin", "top_k", "approx_top_k", "sort")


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


def picks_among_ties(reference: Function, arguments: Sequence[PyTree]) -> bool:
    """Whether a function ranks floats, so that a near tie can give quite another integer."""
    try:
        traced = jax.make_jaxpr(lambda: reference(*arguments))()
    except Exception:  # it has run on these arguments, but is not written in JAX alone
        return False
    return ranks_floats(traced)


def ranks_floats(traced: JaxprLike) -> bool:
    """Whether a jaxpr sorts floats, or finds where the largest or the smallest are."""
    operands = (
        operand.aval
        for equation, _ in equations(traced)
        if equation.primitive.name in _RANKING
        for operand in equation.invars
    )
    return any(
        isinstance(x, ShapedArray) and jnp.issubdtype(x.dtype, jnp.floating) for x in operands
    )


def verify(
    problem: Problem, schedule: Schedule, expected: PyTree, tolerance: float, has_ties: bool = False
) -> float:
    """Returns a schedule's error on the problem's device. The emulator shuffles its pipes.

    It raises an AscendError if the checker refuses a Program, or the error is over the tolerance.
    """
    for call, _ in tally(problem.trace(schedule)):
        program = compile_call(*call)
        for diagnostic in check_program(program, problem.scalars_of(program)):
            if diagnostic.severity == "error":
                raise AscendError(f"the checker refuses it: {diagnostic}")
    is_emulated = problem.device == "emulator"
    device = emulate(problem.chip, shuffle=0) if is_emulated else on_device("npu", problem.chip)
    with device, faults_as_errors():
        run = jax.jit(partial(problem.function, **schedule))
        actual = jax.block_until_ready(run(*problem.arguments))
    results = jax.tree.leaves(actual)
    references = jax.tree.leaves(expected)
    shapes = [[np.shape(x) for x in arrays] for arrays in (results, references)]
    if shapes[0] != shapes[1]:
        raise AscendError(f"its results have shapes {shapes[0]}, and the reference's {shapes[1]}.")
    error = error_of(results, references, has_ties)
    if error > tolerance:
        raise AscendError(
            f"it is off the reference by {error:.2g}; the tolerance is {tolerance:g}."
        )
    return error


def error_of(
    actual: Sequence[ArrayLike], expected: Sequence[ArrayLike], has_ties: bool = False
) -> float:
    """Returns the error of the worst result. `tune` and `build` both compare by this."""
    pairs = zip(actual, expected, strict=True)
    return max((relative_error(a, b, has_ties) for a, b in pairs), default=0.0)


def relative_error(actual: ArrayLike, expected: ArrayLike, has_ties: bool = False) -> float:
    """Returns the largest difference over the largest expected value.

    Values that are not finite must match exactly, or the error is infinite. For integers it is the
    share that differ. Rounding can move one by 1; if one is further off, the error is infinite,
    unless the reference `has_ties` to pick among.
    """
    is_float = jnp.issubdtype(np.asarray(actual).dtype, jnp.floating)
    found = np.asarray(actual, np.float64)
    wanted = np.asarray(expected, np.float64)
    finite = np.isfinite(found) & np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return np.inf
    differences = abs(found[finite] - wanted[finite])
    largest = differences.max(initial=0)
    if is_float:
        return float(largest / (abs(wanted[finite]).max(initial=0) or 1))
    if largest > 1 and not has_ties:
        return np.inf
    return float(np.count_nonzero(differences) / max(found.size, 1))
