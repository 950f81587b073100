"""The kernel that does a whole KDA layer's decode step, against the layer's plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import ascend_xla_backend as ascend
from ling_jax.kernels.rows import Rows
from ling_jax.modules import KDA
from ling_jax.modules.base import configure
from ling_jax.modules.recurrent import RecurrentCache
from ling_jax.modules.step import Step


@pytest.mark.parametrize(("lower_bound", "conv_size"), [(-5.0, 4), (None, 2)])
def test_a_running_a_new_and_a_padding_row_each_get_what_xla_gives(lower_bound, conv_size):
    layer = KDA(32, 2, 16, conv_size=conv_size, lower_bound=lower_bound, rngs=nnx.Rngs(0))
    normal = np.random.default_rng(0).normal
    layer.A_log[...] = jnp.array([0.5, -0.5])
    layer.o_norm.weight[...] = jnp.asarray(normal(size=16), jnp.float32)
    x = normal(size=(3, 32)).astype(np.float32)
    pools = [
        normal(size=(4, *shape)).astype(np.float32)
        for shape in [(2, 16, 16), *[(conv_size - 1, 32)] * 3]
    ]
    for pool in pools:
        pool[0] = np.nan  # the new row's slot holds what another left
    rows = Rows(*np.int32([[0, 1, 2], [1, 1, 0], [9, 0, 0], [3, 0, 1]]), stride=1)
    arguments = (
        x,
        Step(np.zeros(3, np.int32), rows, np.zeros((3, 1), np.int32)),
        RecurrentCache(pools[0], tuple(pools[1:])),
    )

    expected = jax.jit(layer.forward)(*arguments)
    configure(layer, "ascend")
    with ascend.emulate(shuffle=0):
        found = ascend.jit(layer.forward)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, equal_nan=False)
