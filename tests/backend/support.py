import jax
import numpy as np
from jax.experimental import pallas as pl

import ascend_xla_backend as ascend
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.program.program import Instruction


def as_kernel(function):
    """A function of whole arrays as one pallas_call."""

    def call(*arrays):
        def kernel(*refs):
            results = function(*(ref[...] for ref in refs[: len(arrays)]))
            outputs = jax.tree.leaves(refs[len(arrays) :])
            for ref, result in zip(outputs, jax.tree.leaves(results), strict=True):
                ref[...] = result

        return pl.pallas_call(kernel, out_shape=jax.eval_shape(function, *arrays))(*arrays)

    return call


def emulated(function, *arrays):
    """The result in program order, once a random pipe order has given the same."""
    with ascend.emulate():
        plain = jax.jit(function)(*arrays)
    with ascend.emulate(shuffle=0):
        shuffled = jax.jit(function)(*arrays)
    for a, b in zip(jax.tree.leaves(plain), jax.tree.leaves(shuffled), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
    return jax.tree.map(np.asarray, plain)


def assert_matches_jax(function, *arrays, is_fused=True):
    """As a kernel, the function gives just what it does under jit, and is found safe."""
    actual = jax.tree.leaves(emulated(as_kernel(function), *arrays))
    # Without its optimisations, XLA's compiler crashes on some 16-bit integer arithmetic.
    optimised = jax.jit(function, compiler_options={"xla_backend_optimization_level": 2})
    reference = optimised if is_fused else function
    expected = jax.tree.leaves(reference(*jax.device_put(arrays)))
    for number, (a, b) in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_array_equal(np.float64(a), np.float64(b), f"result {number}")
    for program in ascend.compile(as_kernel(function), *arrays):
        assert ascend.check(program) == []


def instructions_in(function, *arrays):
    """The names of all that a function's one kernel does."""
    [program] = ascend.compile(function, *arrays)
    return {x.name for x in walk(program.cube + program.vector) if isinstance(x, Instruction)}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
