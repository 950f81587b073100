import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import extend_chip
from ascend_xla_backend.program.control import For, walk
from ascend_xla_backend.timing.engine import Simulation
from tests.backend.kernel.support import assert_keeps, assert_rewrites, lines, run, section, tile
from tests.backend.support import as_kernel, normal

# A few dozen instructions fill its cache, and a piece of a tile has 1,024 elements.
SMALL_CHIP = extend_chip("small", "910B3", {"vector_icache_kib": 1, "ub_kib": 40})

COPY = """
    %0: f32 1x8 = load @x[8*g f32 1x8/8]
    store @y[8*g f32 1x8/8], %0
"""


def test_unroll_and_jam_takes_two_iterations_at_a_time_and_then_the_odd_one():
    before = """
        for i from 0 to 5 by 1:
          %0: f32 1x8 = load @x[8*i f32 1x8/8]
          store @y[8*i f32 1x8/8], %0
    """
    after = """
        for i0 from 0 to 3 by 2:
          %0: f32 1x8 = load @x[8*i0 f32 1x8/8]
          store @y[8*i0 f32 1x8/8], %0
          %1: f32 1x8 = load @x[8*i0+8 f32 1x8/8]
          store @y[8*i0+8 f32 1x8/8], %1
        %2: f32 1x8 = load @x[32 f32 1x8/8]
        store @y[32 f32 1x8/8], %2
    """
    assert_rewrites("unroll_and_jam", before, after, header="buffers 2")


def test_unroll_and_jam_joins_neighbouring_parallel_steps():
    jammed = run("unroll_and_jam", tile(COPY, "parallel g < 160\nbuffers 2"))
    after = """
        %0: f32 1x8 = load @x[16*g f32 1x8/8]
        store @y[16*g f32 1x8/8], %0
        %1: f32 1x8 = load @x[16*g+8 f32 1x8/8]
        store @y[16*g+8 f32 1x8/8], %1
    """
    assert section(jammed) == lines(after)
    assert [axis.extent for axis in jammed.parallel] == [80]


def test_unroll_and_jam_does_not_leave_cores_idle():
    assert_keeps("unroll_and_jam", COPY, header="parallel g < 40\nbuffers 2")


def chain(length, rows, columns):
    """A load, `length` squarings and a store."""
    shape = f"{rows}x{columns}"
    squares = (f"%{n + 1}: f32 {shape} = mul %{n}, %{n}" for n in range(length))
    window = f"[{rows * columns}*g f32 {shape}/{columns}]"
    return "\n".join(
        [f"%0: f32 {shape} = load @a{window}", *squares, f"store @b{window}, %{length}"]
    )


@pytest.mark.parametrize(("length", "rows", "steps"), [(200, 1, 80), (300, 1, 160), (300, 64, 80)])
def test_unroll_and_jam_overflows_the_cache_only_if_the_work_hides_it(length, rows, steps):
    header = "operand a f32[655360]\nresult b f32[655360]\nparallel g < 160\nbuffers 2"
    jammed = run("unroll_and_jam", tile(chain(length, rows, 64), header))
    assert [axis.extent for axis in jammed.parallel] == [steps]


LARGE = "operand a f32[2097152]\nresult b f32[2097152]"


def test_strip_mine_takes_a_strip_of_rows_at_a_time_and_then_the_rest():
    before = """
        %0: f32 1x1024 = load @w[0 f32 1x1024/1024]
        %1: f32 1027x1024 = load @a[0 f32 1027x1024/1024]
        %2: f32 1027x1024 = mul %1, %0
        %3: f32 1027x1024 = exp %2
        store @b[0 f32 1027x1024/1024], %3
    """
    after = """
        %0: f32 1x1024 = load @w[0 f32 1x1024/1024]
        for strip0 from 0 to 128 by 1:
          %1: f32 8x1024 = load @a[8192*strip0 f32 8x1024/1024]
          %2: f32 8x1024 = mul %1, %0
          %3: f32 8x1024 = exp %2
          store @b[8192*strip0 f32 8x1024/1024], %3
        %4: f32 3x1024 = load @a[1048576 f32 3x1024/1024]
        %5: f32 3x1024 = mul %4, %0
        %6: f32 3x1024 = exp %5
        store @b[1048576 f32 3x1024/1024], %6
    """
    assert_rewrites("strip_mine", before, after, LARGE)
    assert_keeps("strip_mine", before.replace("1027", "64"), LARGE)


@pytest.mark.parametrize(
    ("offset", "operation"), [(1024, "abs"), (0, "transpose")], ids=["shifted", "transposed"]
)
def test_strip_mine_leaves_a_block_whose_strips_would_overwrite_what_others_read(offset, operation):
    body = f"""
        %0: f32 1024x1024 = load @b[0 f32 1024x1024/1024]
        %1: f32 1024x1024 = exp %0
        %2: f32 1024x1024 = {operation} %1
        store @b[{offset} f32 1024x1024/1024], %2
    """
    assert_keeps("strip_mine", body, LARGE)


def normalised(x, w):
    centred = x - x.mean(1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(1, keepdims=True)) * jnp.tanh(w)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (normalised, (41, 200)),
        (lambda x, w: (jnp.exp(x) * w, jnp.exp(x).max(1), x.sum(1, keepdims=True)), (100, 96)),
        (lambda x, w: jnp.exp(x - x.max(0, keepdims=True)) + jnp.arange(100.0)[:, None], (100, 96)),
        (lambda x, w: jnp.concatenate([jnp.exp(x[:, 64:]), x[:, :64] * x[:, 64:]], 1), (90, 128)),
        (lambda x, w: jnp.tanh(x * x + 1).T, (72, 128)),
        (lambda x, w: jnp.exp(x) * x + w, (3, 2100)),
    ],
)
def test_a_rolled_kernel_gives_what_jax_does(function, shape):
    arrays = normal(*shape), normal(1, shape[1], seed=1)
    [program] = ascend.compile(as_kernel(function), *arrays, target=SMALL_CHIP)
    assert sum(isinstance(x, For) for x in walk(program.vector)) > 1  # one is over the grid
    assert ascend.check(program) == []
    expected = jax.tree.leaves(jax.jit(function)(*arrays))
    for a, b in zip(ascend.run(program, *arrays, shuffle=0), expected, strict=True):
        np.testing.assert_allclose(a.reshape(b.shape), b, rtol=1e-4, atol=1e-5)


def test_a_softmax_on_large_blocks_fits_the_instruction_cache():
    def kernel(x_ref, y_ref):
        y_ref[...] = jax.nn.softmax(x_ref[...], axis=1)

    x, block = jax.ShapeDtypeStruct((1024, 4096), "f"), pl.BlockSpec((256, 4096), lambda i: (i, 0))
    call = pl.pallas_call(kernel, x, grid=(4,), in_specs=[block], out_specs=block)
    assert Simulation(*ascend.compile(call, x), {}).code_bytes["vector"] < 16 * 1024


def test_fuse_leaves_a_sum_its_narrowing_and_its_store_to_the_cube():
    before = """
        %a: f32 16x16 = load @x[0 f32 16x16/16]
        %b: f32 16x16 = load @w[0 f32 16x16/16]
        %ab: f32 16x16 = matmul %a, %b
        %ba: f32 16x16 = matmul %b, %a
        %sum: f32 16x16 = add %ab, %ba
        %half: f16 16x16 = convert %sum
        store @out[0 f16 16x16/16], %half
    """
    after = """
        %0: f32 16x16 = load @x[0 f32 16x16/16]
        %1: f32 16x16 = load @w[0 f32 16x16/16]
        store_matmul @out[0 f16 16x16/16], %0, %1, %1, %0
    """
    assert_rewrites("fuse", before, after, header="result out f16[256]")


def test_fuse_does_not_repeat_a_matmul_that_has_two_users():
    body = """
        %0: f32 16x16 = load @x[0 f32 16x16/16]
        %1: f32 16x16 = matmul %0, %0
        store @y[0 f32 16x16/16], %1
        store @y[256 f32 16x16/16], %1
    """
    assert_keeps("fuse", body)
