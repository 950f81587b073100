import linecache
import os

import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.runtime.emulator.launch import launch
from tests.backend import random_kernels
from tests.backend.baseline import assert_unchanged
from tests.backend.random_kernels import RandomKernel


def check(seed):
    kernel = RandomKernel(seed)
    [program] = ascend.compile(kernel.with_pallas, kernel.table, kernel.x, target=kernel.chip)
    assert_unchanged(f"random/{seed}", [program])
    text = str(program)
    program, expected = ascend.parse(text), kernel.with_numpy()
    assert str(program) == text
    # A scatter's addresses are computed from data, so their bounds are left to the emulator.
    for found in ascend.check(program, [kernel.table]):
        assert (found.kind, found.severity) == ("bounds", "unproved"), found
        assert ".at[indices].add(" in linecache.getline(random_kernels.__file__, found.source.line)
    # Each width of the host's vector instructions takes its turn.
    for options in ({"vector_bits": (128, 256, 512)[seed % 3]}, {"shuffle": seed}):
        [result] = launch(program, [kernel.table, kernel.x], **options)
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_kernel_is_safe_and_agrees_with_numpy_in_any_pipe_order(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, int(os.environ.get("RANDOM_KERNELS", "100"))))
def test_many_more_random_kernels_agree(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_pallas_interpreter_gives_the_result_that_the_kernels_are_held_to(seed):
    kernel = RandomKernel(seed)
    interpreted = kernel.with_pallas(kernel.table, kernel.x, interpret=True)
    np.testing.assert_array_equal(interpreted, kernel.with_numpy())
