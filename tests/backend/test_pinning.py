import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from tests.backend.support import emulated, normal


def summing(metadata):
    def kernel(x_ref, y_ref, total_ref):
        total_ref[...] = jnp.zeros_like(total_ref)

        @pl.loop(0, len(x_ref))
        def add(turn):
            total_ref[...] += x_ref[turn]

        y_ref[...] = total_ref[...]

    def call(x):
        result = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
        scratch = [pltpu.VMEM(result.shape, x.dtype)]
        return pl.pallas_call(kernel, result, scratch_shapes=scratch, metadata=metadata)(x)

    return call


@pytest.mark.parametrize(
    ("shape", "metadata", "stays_on_core"),
    [
        ((16, 1024), {"ascend_scratch": "UB"}, True),
        ((3, 5, 19), {"ascend_scratch": "UB"}, True),
        ((64, 1024), {"ascend_scratch": "UB"}, False),
        ((16, 1024), None, False),
    ],
)
def test_scratch_stays_in_the_unified_buffer_if_asked_and_it_fits(shape, metadata, stays_on_core):
    x = normal(9, *shape)
    np.testing.assert_allclose(emulated(summing(metadata), x), x.sum(0), atol=1e-5)
    [program] = ascend.compile(summing(metadata), x)
    assert ascend.check(program) == []
    assert (ascend.profile(program).traffic.workspace == 0) == stays_on_core
