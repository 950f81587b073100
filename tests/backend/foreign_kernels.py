"""Holds each pallas_call in a library's function to Pallas's interpreter.

The function runs once, on the interpreter, and each launch's arrays are kept. Every launch is then
compiled, checked and emulated on those same arrays, so a fault shows in the kernel that has it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import ascend_xla_backend as ascend
from ascend_xla_backend import jax_internals
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.program.storage import to_stored
from ascend_xla_backend.runtime.emulator.launch import Emulator, faults_as_errors

FLOATS = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
# Of a result's largest value. The two sides round to bfloat16 at different steps.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2}


class Launch(NamedTuple):
    params: dict
    operands: list[np.ndarray]
    results: list[np.ndarray]


def on_a_tpu():
    """A context in which a library that asks which TPU it has gets an answer."""
    device = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def random_arrays(dtype, *shapes, scale=1.0):
    generator = np.random.default_rng(0)
    return [(generator.standard_normal(x) * scale).astype(jnp.dtype(dtype)) for x in shapes]


def segments(length):
    """The ids of two sequences that are packed end to end."""
    return np.int32(np.arange(length) >= length // 3)


def page_table(sequences, pages):
    return np.int32(np.random.default_rng(0).permutation(sequences * pages)).reshape(sequences, -1)


def with_gradient(function):
    """The function, and the gradient of half its squared norm with respect to every argument."""

    def run(*arguments):
        result, backward = jax.vjp(function, *arguments)
        return result, backward(result)

    return run


def run_with(launcher, function, *arguments):
    """Runs a function, with `launcher(params, *operands)` for each of its pallas_calls.

    Returns its result, and each launch that it made.
    """
    launches = []

    def lower_and_keep(context, *values, **params):
        def keep(operands, results):
            launches.append(Launch(params, *jax.tree.map(np.array, (operands, results))))
            return results

        def run(*operands):
            results = list(launcher(params, *operands))
            return jax.pure_callback(keep, results, list(operands), results)

        return mlir.lower_fun(run, multiple_results=True)(context, *values)

    with ascend.emulate():  # which installs the backend's lowering, and so the hook below
        pass
    with pytest.MonkeyPatch.context() as patch, faults_as_errors():
        patch.setattr(jax_internals, "lower_as_jax_does", lower_and_keep)
        result = jax.tree.map(np.asarray, jax.jit(lambda *x: function(*x))(*arguments))
    return result, launches


def interpreted(params, *operands):
    return jax_internals.interpret_pallas_call(operands, params)


def emulated(params, *operands):
    return Emulator(shuffle=0).launch(compiled(params, operands), operands, params["out_avals"])


def compiled(params, operands):
    return compile_call([jax.typeof(x) for x in operands], params, find_chip("910B3"))


def assert_safe(launch, faults=()):
    program = compiled(launch.params, launch.operands)
    stored = [np.asarray(to_stored(jnp.asarray(x))) for x in launch.operands]
    found = ascend.check(program, stored)
    errors = [str(x) for x in found if x.severity == "error" and x.kind not in faults]
    assert not errors, "\n".join(errors)


def assert_close(results, expected_results, tolerance):
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected_results), strict=True)
    for actual, expected in pairs:
        if not jnp.issubdtype(expected.dtype, jnp.floating):
            np.testing.assert_array_equal(actual, expected)
            continue
        actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
        is_written = ~np.isnan(expected)  # the interpreter's results start as NaN
        largest = np.abs(expected[np.abs(expected) < 1e30]).max(initial=0)  # masks are larger
        np.testing.assert_allclose(
            actual[is_written], expected[is_written], rtol=tolerance, atol=tolerance * largest
        )


def assert_launch_agrees(launch, tolerance, faults=()):
    assert_safe(launch, faults)
    with faults_as_errors():
        results = jax.block_until_ready(jax.jit(partial(emulated, launch.params))(*launch.operands))
    assert_close(results, launch.results, tolerance)


def assert_agrees(function, *arguments, launches=1, reference=None, faults=()):
    """Asserts that the function makes so many launches, and that each is safe and right.

    A `reference` takes the place of the interpreter, for a kernel which that cannot run.
    `faults` are the kinds of error that the kernel's own source is known to have.
    """
    result, made = run_with(emulated if reference else interpreted, function, *arguments)
    expected = jax.jit(reference)(*arguments) if reference else result
    assert len(made) == launches, f"{len(made)} launches"
    assert not any(np.isnan(np.asarray(x, np.float32)).any() for x in jax.tree.leaves(expected))
    is_narrow = any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(arguments))
    tolerance = TOLERANCES["bfloat16" if is_narrow else "float32"]
    if reference:
        for launch in made:
            assert_safe(launch, faults)
        assert_close(result, expected, tolerance)
    else:
        for launch in made:
            assert_launch_agrees(launch, tolerance, faults)
