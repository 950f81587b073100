"""The tiles of gemms that are larger than the cube's buffers."""

from random import Random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import extend_chip
from tests.backend.support import as_kernel

CHIPS = ["910B3", extend_chip("small", "910B3", {"l1_kib": 128, "l0c_kib": 32})]


def product(left_axis, right_axis):
    def function(x, w):
        wide = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
        numbers = ((left_axis,), (right_axis,)), ((), ())
        return lax.dot_general(x, w, numbers, preferred_element_type=wide)

    return as_kernel(function)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60))]
)
def test_a_gemm_of_any_shape_is_exact_and_safe(seed):
    random = Random(seed)
    rows, columns = (random.choice([1, 40, 130, 176, 300, 690, 1100]) for _ in range(2))
    depth = random.choice([48, 200, 512, 1600, 4200])
    dtype = random.choice([jnp.bfloat16, jnp.int8, jnp.float32])
    axes = random.randrange(2), random.randrange(2)
    x, w = (np.random.default_rng(n).integers(-3, 4, (n, depth)) for n in (rows, columns))
    stored = [(a if axis else a.T).astype(dtype) for a, axis in zip((x, w), axes, strict=True)]
    [program] = ascend.compile(product(*axes), *stored, target=random.choice(CHIPS))
    assert ascend.check(program) == []
    [result] = ascend.run(program, *stored, shuffle=seed)
    np.testing.assert_array_equal(result, np.float32(x) @ np.float32(w).T)


@pytest.mark.parametrize("rows, columns", [(128, 1024), (1024, 256)])
def test_a_shallow_gemm_loads_each_factor_once(rows, columns):
    x, w = (np.zeros((n, 512), jnp.bfloat16) for n in (rows, columns))
    [program] = ascend.compile(product(1, 1), x, w)
    assert ascend.profile(program).traffic.loaded == x.nbytes + w.nbytes
