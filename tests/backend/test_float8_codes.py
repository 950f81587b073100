import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascend_xla_backend.kernel.frontend.float8 import FLOAT8, from_float32, to_float32

CODES = np.arange(256, dtype=np.uint8)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_code_widens_as_in_xla(dtype):
    expected = np.asarray(jnp.asarray(CODES.view(dtype)).astype(jnp.float32))
    found = np.asarray(jax.jit(to_float32, static_argnums=1)(CODES.astype(np.int32), dtype))
    np.testing.assert_array_equal(found.view(np.int32), expected.view(np.int32))


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_narrowing_rounds_and_overflows_as_in_xla(dtype):
    # Every tie is a bfloat16, so these are all the ties and their neighbours.
    ties = np.arange(2**16, dtype=np.uint32) << 16
    x = np.concatenate([ties, ties - 1, ties + 1]).view(np.float32)
    expected = np.asarray(jnp.asarray(x).astype(dtype)).view(np.uint8)
    np.testing.assert_array_equal(jax.jit(from_float32, static_argnums=1)(x, dtype), expected)
