"""Kernels over a mesh of cores, which Mosaic GPU's all are, are refused by name."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend

X = jnp.ones((128, 128), jnp.float16)


def emulate(function, *arguments):
    with ascend.emulate():
        return jax.jit(function)(*arguments)


def copy(x):
    def kernel(x_ref, y_ref):
        pltpu.sync_copy(x_ref, y_ref)

    return pl.kernel(kernel, x, mesh=pltpu.create_tensorcore_mesh("core", num_cores=1))(x)


in_each_way = pytest.mark.parametrize("run", [emulate, ascend.compile, ascend.record])


@in_each_way
def test_a_mosaic_gpu_kernel_is_refused(run):
    library = pytest.importorskip("jax.experimental.pallas.ops.gpu.ragged_dot_mgpu")
    blocks = {"block_m": 64, "block_n": 64, "block_k": 64, "grid_block_n": 1}

    def multiply(x):
        sizes = jnp.int32([128])
        return library.ragged_dot(x, x[None], group_sizes=sizes, max_concurrent_steps=2, **blocks)

    with pytest.raises(ascend.AscendError, match="Mosaic GPU"):
        run(multiply, X)


@in_each_way
def test_a_kernel_over_a_tpus_cores_is_refused(run):
    with pytest.raises(ascend.AscendError, match=r"pl\.kernel.*parallel grid axis"):
        run(copy, X)


def test_outside_the_emulator_such_a_kernel_is_left_to_jax():
    emulate(jnp.negative, X)
    lowered = jax.jit(copy).trace(X).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()
