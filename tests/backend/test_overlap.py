"""What the compiler does to keep the pipes and the cores busy. The results must not change."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import extend_chip
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.program.program import Instruction
from tests.backend.support import as_kernel, normal

ONE_GROUP = extend_chip("one", "910B3", {"groups": 1})
SMALL = extend_chip(
    "small", "910B3", {"groups": 2, "l1_kib": 64, "l0a_kib": 32, "l0b_kib": 32, "l0c_kib": 8}
)


def named(body, name):
    return [x for x in walk(body) if isinstance(x, Instruction) and x.name == name]


def safely(function, *arrays, chip=None):
    """The Program and its result in a random pipe order, once the checker has passed it."""
    [program] = ascend.compile(function, *arrays, target=chip)
    assert ascend.check(program) == []
    return program, np.asarray(ascend.run(program, *arrays, shuffle=1)[0])


@dataclass
class Matmul:
    """The usual ways to write a blocked matmul."""

    style: str
    block: tuple[int, int, int]
    flips: tuple[bool, bool] = (False, False)

    def product(self, a, b):
        axes = ((1 - self.flips[0],), (int(self.flips[1]),))
        wide = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
        return lax.dot_general(a, b, (axes, ((), ())), preferred_element_type=wide)

    def kernel(self, a_ref, b_ref, out_ref, total_ref):
        step, product = pl.program_id(2), self.product(a_ref[...], b_ref[...])
        if self.style == "first or later":
            pl.when(step == 0)(lambda: total_ref.set(product))
            pl.when(step > 0)(lambda: total_ref.set(total_ref[...] + product))
        else:
            pl.when(step == 0)(lambda: total_ref.set(jnp.zeros_like(product)))
            total_ref[...] += product
        is_last = self.style == "store each step" or step == pl.num_programs(2) - 1
        pl.when(is_last)(lambda: out_ref.set(total_ref[...].astype(out_ref.dtype)))

    def __call__(self, a, b, dtype=jnp.float32):
        (rows, columns, depth), (left, right) = self.block, (1 - 2 * flip for flip in self.flips)
        (m, k), (_, n) = a.shape[::left], b.shape[::right]
        return pl.pallas_call(
            self.kernel,
            jax.ShapeDtypeStruct((m, n), dtype),
            grid=(pl.cdiv(m, rows), pl.cdiv(n, columns), k // depth),
            in_specs=[
                pl.BlockSpec((rows, depth)[::left], lambda i, j, s: (i, s)[::left]),
                pl.BlockSpec((depth, columns)[::right], lambda i, j, s: (s, j)[::right]),
            ],
            out_specs=pl.BlockSpec((rows, columns), lambda i, j, s: (i, j)),
            scratch_shapes=[pltpu.VMEM((rows, columns), "i" if a.dtype == jnp.int8 else "f")],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary")
            ),
        )(a, b)


STYLES = ["zero then add", "first or later", "store each step"]
sides = st.sampled_from([1, 5, 16, 40, 128, 150, 300])


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.builds(
        Matmul,
        st.sampled_from(STYLES),
        st.tuples(sides, sides, sides),
        st.tuples(st.booleans(), st.booleans()),
    ),
    st.tuples(*[st.sampled_from([1, 2, 2.5])] * 2, st.sampled_from([1, 2, 3, 9, 20])),
    st.sampled_from([np.float32, np.float16, jnp.bfloat16, np.int8]),
    st.sampled_from([np.float32, np.float16, jnp.bfloat16]),
    st.sampled_from(["910B3", ONE_GROUP, SMALL]),
)
@pytest.mark.slow
def test_any_blocked_matmul_is_safe_and_exact(matmul, counts, dtype, result, chip):
    m, n, k = (int(size * count) for size, count in zip(matmul.block, counts, strict=True))
    a, b = (np.random.default_rng(0).integers(-2, 3, x).astype("f") for x in ((m, k), (k, n)))
    stored = [
        (x.T if flip else x).astype(dtype) for x, flip in zip((a, b), matmul.flips, strict=True)
    ]
    _, actual = safely(partial(matmul, dtype=result), *stored, chip=chip)
    np.testing.assert_array_equal(actual, (a @ b).astype(result))


@pytest.mark.parametrize("style", STYLES)
def test_a_matmuls_sum_stays_on_the_cube_in_code_that_does_not_grow_with_it(style):
    def program(size):
        x = jax.ShapeDtypeStruct((size, size), jnp.bfloat16)
        return ascend.compile(partial(Matmul(style, (512, 512, 256)), dtype=x.dtype), x, x)[0]

    small, large = program(8192), program(16384)
    assert large.vector == () and large.workspace.size == 0
    assert len(str(large).splitlines()) == len(str(small).splitlines())


def test_a_sum_in_a_fori_loop_stays_on_the_cube():
    def kernel(a_ref, b_ref, out_ref):
        def step(i, total):
            return total + a_ref[:, pl.ds(32 * i, 32)] @ b_ref[pl.ds(32 * i, 32), :]

        out_ref[...] = lax.fori_loop(1, 8, step, jnp.zeros(out_ref.shape))

    a, b = normal(16, 256), normal(256, 48)
    program, actual = safely(pl.pallas_call(kernel, jax.ShapeDtypeStruct((16, 48), "f")), a, b)
    assert program.vector == ()
    np.testing.assert_allclose(actual, a[:, 32:] @ b[32:], atol=1e-4)


def test_a_running_sum_that_is_read_on_the_way_is_kept_step_by_step():
    def kernel(a_ref, b_ref, out_ref, total_ref):
        pl.when(pl.program_id(0) == 0)(lambda: total_ref.set(jnp.zeros_like(total_ref)))
        total_ref[...] += a_ref[...] @ b_ref[...]
        out_ref[...] = total_ref[...]

    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((6, 16, 16), "f"),
        grid=(6,),
        in_specs=[
            pl.BlockSpec((16, 16), lambda i: (0, i)),
            pl.BlockSpec((16, 16), lambda i: (i, 0)),
        ],
        out_specs=pl.BlockSpec((None, 16, 16), lambda i: (i, 0, 0)),
        scratch_shapes=[pltpu.VMEM((16, 16), "f")],
    )
    a, b = normal(16, 96), normal(96, 16)
    expected = [a[:, :end] @ b[:end] for end in range(16, 97, 16)]
    np.testing.assert_allclose(safely(call, a, b)[1], expected, atol=1e-4)


def test_a_matmul_may_overwrite_its_own_factor():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        pl.loop(0, 2)(lambda _: out_ref.set(out_ref[...] @ out_ref[...]))

    x = np.random.default_rng(0).integers(-1, 2, (200, 200)).astype("f")
    actual = safely(pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, "f")), x)[1]
    np.testing.assert_array_equal(actual, np.linalg.matrix_power(x, 4))


def test_chained_16_bit_matmuls_pass_through_l1_and_not_through_memory():
    x = np.random.default_rng(0).integers(-1, 2, (64, 64)).astype(np.float16)
    program, actual = safely(as_kernel(lambda x: x @ x @ x @ x.T), x)
    assert (len(named(program.cube, "TMOV")), len(named(program.cube, "TSTORE"))) == (2, 1)
    wide = x.astype("f")
    np.testing.assert_array_equal(actual, (wide @ wide @ wide @ wide.T).astype(np.float16))


def blockwise(function, buffers, semantics="parallel"):
    spec = pl.BlockSpec((64, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(buffers))

    def call(x, y):
        return pl.pallas_call(
            lambda x_ref, y_ref, out_ref: out_ref.set(function(x_ref[...], y_ref[...])),
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(len(x) // 64,),
            in_specs=[spec, spec],
            out_specs=spec,
            compiler_params=pltpu.CompilerParams(dimension_semantics=(semantics,)),
        )(x, y)

    return call


@pytest.mark.parametrize("semantics", ["parallel", "arbitrary"])
@pytest.mark.parametrize(
    "function",
    [lambda x, y: jnp.exp(x) / y, lambda x, y: jnp.tanh(x @ y.T) @ y],
    ids=["vector", "mixed"],
)
def test_a_second_buffer_shortens_the_modelled_time_and_changes_no_number(function, semantics):
    x, y = normal(2048, 128), normal(2048, 128, seed=1)
    (one, first), (two, second) = (
        safely(blockwise(function, buffers, semantics), x, y, chip=ONE_GROUP) for buffers in (1, 2)
    )
    np.testing.assert_array_equal(first, second)
    assert ascend.profile(two).time_us < ascend.profile(one).time_us


def test_a_loop_with_no_branch_does_not_drain_its_core_each_turn():
    x = normal(2048, 128)
    program, _ = safely(blockwise(jnp.add, 2), x, x, chip=ONE_GROUP)
    [loop] = [item for item in program.vector if hasattr(item, "body")]
    assert ("ALL",) not in [x.operands for x in named(loop.body, "pipe_barrier")]


def test_the_two_sources_of_an_instruction_lie_in_different_banks():
    program, _ = safely(as_kernel(lambda x, y, z: (jnp.exp(x) + y) * z), *normal(3, 64, 128))
    pairs = [x.operands[1:] for name in ("TADD", "TMUL") for x in named(program.vector, name)]
    assert [(a.address - b.address) % 512 for a, b in pairs] == [256, 256]


def test_the_cube_loads_once_what_two_paired_steps_share():
    def call(x, weight):
        return pl.pallas_call(
            lambda x_ref, w_ref, out_ref: out_ref.set(jnp.exp(x_ref[...] @ w_ref[...])),
            jax.ShapeDtypeStruct(x.shape, "f"),
            grid=(2,),
            in_specs=[
                pl.BlockSpec((16, 32), lambda i: (i, 0)),
                pl.BlockSpec((32, 32), lambda i: (0, 0)),
            ],
            out_specs=pl.BlockSpec((16, 32), lambda i: (i, 0)),
        )(x, weight)

    program, _ = safely(call, normal(32, 32), normal(32, 32), chip=ONE_GROUP)
    assert [x.operands[1].tensor.name for x in named(program.cube, "TLOAD")] == ["x", "w", "x"]


def test_scalars_that_tracing_settles_are_kept_in_the_program_and_its_text():
    def gather(x, table):
        return pl.pallas_call(
            lambda table_ref, x_ref, out_ref: out_ref.set(x_ref[...]),
            jax.ShapeDtypeStruct(x.shape, "f"),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                1,
                (3,),
                [pl.BlockSpec((8, 8), lambda i, t: (t[i], 0))],
                pl.BlockSpec((8, 8), lambda i, t: (i, 0)),
            ),
        )(table, x)

    x = normal(24, 8)
    [settled] = ascend.compile(lambda x: jax.jit(gather)(x, 2 - jnp.arange(3)), x)
    assert "operand table i32[3] = 2,1,0\n" in str(settled)
    assert ascend.check(ascend.parse(str(settled))) == []
    assert [x.kind for x in ascend.check(settled, {"table": [0, 1, 3]})] == ["bounds"]
    [unknown] = ascend.compile(gather, x, np.arange(3, dtype=np.int32))
    assert [x.severity for x in ascend.check(unknown)] == ["unproved"]
    with pytest.raises(ascend.AscendError, match="one for each element"):
        ascend.parse(str(settled).replace("2,1,0", "2,1"))
