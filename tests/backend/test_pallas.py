"""Pallas's features, and JAX's transformations around them."""

import inspect
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from tests.backend.support import as_kernel, emulated, normal


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def doubled(x):
    def doubling(x_ref, o_ref):
        o_ref[...] = 2 * x_ref[...] + pl.program_id(0)

    block = pl.BlockSpec((4, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(doubling, like(x), grid=(2,), in_specs=[block], out_specs=block)(x)


def doubled_by_numpy(x):
    return 2 * x + np.repeat([0, 1], 4)[:, None].astype("f")


def test_it_runs_eagerly_and_under_vmap_and_scan():
    x = normal(3, 8, 5)
    with ascend.emulate():
        np.testing.assert_array_equal(doubled(x[0]), doubled_by_numpy(x[0]))
    np.testing.assert_array_equal(emulated(jax.vmap(doubled), x), doubled_by_numpy(x))
    np.testing.assert_array_equal(emulated(lambda x: lax.map(doubled, x), x), doubled_by_numpy(x))


def test_one_jitted_function_follows_the_context_that_it_is_called_in():
    function, x, before = jax.jit(doubled), normal(8, 3), ascend.launches()
    for chip in ("910B1", "910_9362", "910B1"):
        with ascend.emulate(chip):
            function(x).block_until_ready()
    assert ascend.launches() - before == {("doubling", "910B1"): 2, ("doubling", "910_9362"): 1}
    with pytest.raises(ValueError, match="interpret"):  # JAX's own lowering, on a CPU
        function(x)


def test_compile_gives_a_program_for_each_call_without_data():
    shape = jax.ShapeDtypeStruct((8, 2**12), jnp.float32)
    programs = ascend.compile(lambda x: jax.jit(doubled)(doubled(x)), shape, target="910b4")
    assert [(p.name, p.chip.name) for p in programs] == [("doubling", "910B4")] * 2


def test_an_unknown_chip_is_refused_with_the_known_ones():
    with pytest.raises(ascend.AscendError, match=r"no chip '910Z'.*910B3"):
        ascend.compile(doubled, normal(8, 3), target="910Z")


def test_a_dynamic_grid_runs_as_many_steps_as_it_is_told():
    def count(steps):
        def kernel(o_ref):
            o_ref[...] = jnp.where(pl.program_id(0) == 0, 0, o_ref[...]) + pl.num_programs(0)

        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 1), jnp.int32), grid=(steps,))()

    assert [emulated(count, steps).item() for steps in (1, 7)] == [1, 49]


@pytest.mark.parametrize("steps", [1, 3])
def test_an_aliased_input_keeps_its_old_values_and_untouched_blocks_survive(steps):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.zeros_like(o_ref)
        o_ref[...] += x_ref[...] + 1

    def call(x):
        block = pl.BlockSpec((2, 5), lambda i: (1, 0))
        options = {"in_specs": [block], "out_specs": block, "input_output_aliases": {0: 0}}
        return pl.pallas_call(kernel, like(x), grid=(steps,), **options)(x)

    x = normal(6, 5)
    np.testing.assert_array_equal(emulated(call, x), x + np.array([[0, 0, 1, 1, 0, 0]], "f").T)


def test_a_while_loop_can_depend_on_the_data():
    def halved(x):
        return lax.while_loop(lambda x: abs(x).max() > 1, lambda x: x / 2, x)

    x = normal(5, 7) * 100
    np.testing.assert_array_equal(emulated(as_kernel(halved), x), halved(x))


def test_blocks_larger_than_the_unified_buffer_are_cut_and_spilled():
    def softmax_of_product(a, b):
        return jax.nn.softmax(a @ b, axis=0) + a[:, :1]

    a, b = normal(700, 300), normal(300, 520, seed=1) / 10
    result = emulated(as_kernel(softmax_of_product), a, b)
    np.testing.assert_allclose(result, softmax_of_product(a, b), atol=1e-5)


@pytest.mark.parametrize("width", [4, 100, 126])
def test_rows_of_any_width_leave_their_neighbours_alone(width):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]
        o_ref[1:3, 1 : 1 + width] = -x_ref[2:4, 3 : 3 + width]

    x = normal(4, 130)
    expected = x.copy()
    expected[1:3, 1 : 1 + width] = -x[2:4, 3 : 3 + width]
    np.testing.assert_array_equal(emulated(pl.pallas_call(kernel, like(x)), x), expected)


def test_a_batched_matmul_takes_any_orientation():
    def product(a, b):
        return jnp.einsum("kbm,nbk->bmn", a, b)

    a, b = normal(20, 3, 7), normal(9, 3, 20, seed=1)
    np.testing.assert_allclose(emulated(as_kernel(product), a, b), product(a, b), atol=1e-5)


def test_an_unsupported_primitive_is_named_with_the_kernels_own_line():
    line = inspect.currentframe().f_lineno + 1
    kernel = as_kernel(lambda x: jnp.fft.irfft(x.astype(jnp.complex64)))
    with pytest.raises(ascend.AscendError, match=rf"test_pallas.py:{line}: `.*complex64"):
        ascend.compile(kernel, normal(4, 4))
    with pytest.raises(ascend.AscendError, match=r"test_pallas.py:\d+: `zeta`.*no rule"):
        ascend.compile(as_kernel(lambda x: jax.lax.zeta(x, x)), normal(4, 4))


def test_an_index_outside_its_array_is_an_error_that_names_both():
    def kernel(index_ref, table_ref, o_ref):
        o_ref[...] = table_ref[...]

    spec = pltpu.PrefetchScalarGridSpec(
        1, (1,), [pl.BlockSpec((1, 8), lambda i, index: (index[0], 0))], pl.BlockSpec((1, 8))
    )
    call = pl.pallas_call(kernel, like(normal(1, 8)), grid_spec=spec)
    with pytest.raises(Exception, match=r"test_pallas.py:\d+: .*bytes 128 to 160 of `table`"):
        emulated(call, np.array([4], np.int32), normal(4, 8))


def test_only_real_elements_of_edge_blocks_reach_a_result():
    """The padding is NaN in a shuffled run, and all real values are negative."""

    def kernel(x_ref, peak_ref, total_ref):
        @pl.when(pl.program_id(1) == 0)
        def begin():
            peak_ref[...], total_ref[...] = jnp.full((32, 1), -jnp.inf), jnp.zeros((32, 1))

        column = lax.broadcasted_iota(jnp.int32, (32, 128), 1) + 128 * pl.program_id(1)
        x = jnp.where(column < 130, x_ref[...], -jnp.inf)
        peak_ref[...] = jnp.maximum(peak_ref[...], x.max(1, keepdims=True))
        total_ref[...] += jnp.exp(x).sum(1, keepdims=True)

    x, column = -abs(normal(34, 130)) - 1, pl.BlockSpec((32, 1), lambda i, j: (i, 0))
    specs = {"in_specs": [pl.BlockSpec((32, 128), lambda i, j: (i, j))], "out_specs": [column] * 2}
    peak, total = emulated(pl.pallas_call(kernel, [like(x[:, :1])] * 2, grid=(2, 2), **specs), x)
    np.testing.assert_array_equal(peak, x.max(1, keepdims=True))
    np.testing.assert_allclose(total, np.exp(x).sum(1, keepdims=True), rtol=1e-6)


def test_an_outputs_padding_keeps_what_the_kernel_wrote_there():
    def kernel(o_ref):
        @pl.when(pl.program_id(0) == 0)
        def begin():
            o_ref[...] = jnp.ones_like(o_ref)

        o_ref[...] += o_ref[...].sum()

    call = pl.pallas_call(
        kernel, like(normal(1, 3)), grid=(2,), out_specs=pl.BlockSpec((1, 8), lambda i: (0, 0))
    )
    assert emulated(call).tolist() == [[81] * 3]


def test_it_runs_on_each_device_under_shard_map():
    script = """
import jax, numpy as np, ascend_xla_backend as ascend
from tests.backend.test_pallas import doubled, doubled_by_numpy, normal
jax.config.update("jax_num_cpu_devices", 8)
mesh = jax.make_mesh((8,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
rows, x = jax.P("rows"), normal(8, 8, 5)
with ascend.emulate():
    split = jax.shard_map(doubled, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    y = jax.jit(split)(x.reshape(64, 5))
print((np.asarray(y).reshape(x.shape) == doubled_by_numpy(x)).all(), ascend.launches().total())
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
    )
    assert result.stdout == "True 8\n", result.stderr
