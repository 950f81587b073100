"""Rules of the chip that a Program must follow. Each test takes away what the compiler did."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import ascend_xla_backend as ascend
from ascend_xla_backend.kernel.passes.legalise import matmul_offload
from ascend_xla_backend.kernel.passes.place import core_placement
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.runtime.emulator.launch import launch
from tests.backend.support import as_kernel

SEEDS = range(40)


def integers(*shape, dtype=np.float32, seed=0, most=2):
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(dtype)


def names(stream):
    return [getattr(x, "name", None) for x in walk(stream)]


def without_barriers(program, pipe):
    text, count = re.subn(rf" *pipe_barrier {pipe}\b.*\n", "", str(program))
    assert count
    return ascend.parse(text)


def is_right_in_every_order(program, arrays, expected):
    run = jax.jit(lambda seed: launch(program, arrays, shuffle=seed)[0])
    return all(np.array_equal(run(seed), expected) for seed in SEEDS)


def assert_needs_barriers(program, pipe, arrays, expected):
    assert ascend.check(program) == []
    assert is_right_in_every_order(program, arrays, expected)
    mutant = without_barriers(program, pipe)
    races = [x.message for x in ascend.check(mutant) if x.kind == "race"]
    assert races and all(race.count(f" on {pipe} of") == 2 for race in races)
    assert not is_right_in_every_order(mutant, arrays, expected)


def assert_safe_and_exact(function, arrays, expected):
    [program] = ascend.compile(function, *arrays)
    assert ascend.check(program) == []
    np.testing.assert_array_equal(ascend.run(program, *arrays, shuffle=0)[0], expected)
    return program


# Instructions that overtake each other on one pipe.


def two_products(rows, columns):
    a, c = integers(2, rows, 16)
    b, d = integers(2, 16, columns, seed=1)
    [program] = ascend.compile(as_kernel(lambda a, b, c, d: a @ b + c @ d), a, b, c, d)
    return program, (a, b, c, d), a @ b + c @ d


def test_small_matmuls_into_one_accumulator_need_a_barrier():
    program, arrays, expected = two_products(48, 48)  # 9 fractals
    assert_needs_barriers(program, "M", arrays, expected)


def test_matmuls_of_ten_fractals_need_no_barrier():
    program, arrays, expected = two_products(32, 80)
    assert "TMATMUL_ACC" in names(program.cube) and "pipe_barrier M" not in str(program)
    assert ascend.check(program) == []
    assert is_right_in_every_order(program, arrays, expected)


def test_stores_that_overlap_need_a_barrier():
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...]
        out_ref[0:8] = y_ref[0:8]

    x, y = integers(2, 16, 64)
    [program] = ascend.compile(pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, "f")), x, y)
    assert_needs_barriers(program, "MTE3", (x, y), np.concatenate([y[:8], x[8:]]))


def test_the_cubes_stores_that_overlap_need_a_barrier():
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] @ x_ref[...]
        out_ref[0:16] = y_ref[0:16] @ y_ref[...]

    x, y = integers(2, 32, 32)
    [program] = ascend.compile(pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, "f")), x, y)
    assert_needs_barriers(program, "FIX", (x, y), np.concatenate([y[:16] @ y, x[16:] @ x]))


def vector_program(*lines):
    header = "format 2\nprogram p\nchip 910B3\ngroups 1\noperand x f32[8,8]\nresult y f32[4,8]"
    body = "".join(f"    {line}\n" for line in lines)
    return ascend.parse(
        f"{header}\nworkspace 0\ncube:\nvector:\n  if lane:\n{body}constants 0:\nend"
    )


def test_loads_that_overlap_need_a_barrier_even_with_a_flag_between_them():
    program = vector_program(
        "TLOAD UB[0 f32 4x8/8], @x[0 f32 4x8/8]",
        "set_flag MTE2, V, 0",
        "wait_flag MTE2, V, 0",
        "pipe_barrier MTE2",
        "TLOAD UB[0 f32 2x8/8], @x[32 f32 2x8/8]",
        "set_flag MTE2, MTE3, 0",
        "wait_flag MTE2, MTE3, 0",
        "TSTORE @y[0 f32 4x8/8], UB[0 f32 4x8/8]",
    )
    x = integers(8, 8)
    assert_needs_barriers(program, "MTE2", (x,), x[[4, 5, 2, 3]])


# Fields that are too narrow for their values.


def dot(a, b, axes=(1, 0)):
    numbers = ((axes[0],), (axes[1],)), ((), ())
    return lax.dot_general(a, b, numbers, preferred_element_type=jnp.float32)


LONG = 66560


@pytest.mark.parametrize(
    ("left", "right", "axes"),
    [
        ((2, LONG), (LONG, 16), (1, 0)),
        ((3, LONG), (2, LONG), (1, 1)),
        ((2, 3), (3, LONG), (1, 0)),
        ((2, LONG), (2, 3), (0, 0)),
    ],
    ids=["depth", "depth of both", "columns", "rows"],
)
def test_a_factor_whose_rows_are_too_long_for_the_cube_is_split(left, right, axes):
    a = integers(*left, dtype=np.float16)
    b = integers(*right, dtype=np.float16, seed=1)
    expected = np.tensordot(a.astype("f"), b.astype("f"), axes)
    assert_safe_and_exact(as_kernel(lambda a, b: dot(a, b, axes)), (a, b), expected)


def test_a_factor_of_one_row_is_read_in_place_however_long():
    a = integers(1, 2 * LONG, dtype=np.float16)
    b = integers(2 * LONG, 16, dtype=np.float16)
    program = assert_safe_and_exact(as_kernel(dot), (a, b), a.astype("f") @ b.astype("f"))
    assert program.vector == ()
    assert max(map(int, re.findall(r"@\w+\[[^\]]*/(\d+)", str(program)))) < 2**16


def last_logits(x, weight):
    """Sums over two blocks of the last columns of a vocabulary's weights."""

    def kernel(x_ref, w_ref, out_ref):
        pl.when(pl.program_id(0) == 0)(lambda: out_ref.set(jnp.zeros_like(out_ref)))
        out_ref[...] += dot(x_ref[...], w_ref[...])

    blocks = [
        pl.BlockSpec((16, 16), lambda k: (0, k)),
        pl.BlockSpec((16, 128), lambda k: (k, weight.shape[1] // 128 - 1)),
    ]
    out = jax.ShapeDtypeStruct((16, 128), "f")
    whole = pl.BlockSpec((16, 128), lambda k: (0, 0))
    return pl.pallas_call(kernel, out, grid=(2,), in_specs=blocks, out_specs=whole)(x, weight)


def test_a_block_of_a_wide_weight_is_copied_for_the_cube(monkeypatch):
    x = integers(16, 32, dtype=np.float16)
    weight = integers(32, 152064, dtype=np.float16)
    assert_safe_and_exact(last_logits, (x, weight), x.astype("f") @ weight[:, -128:].astype("f"))
    monkeypatch.setattr(matmul_offload, "is_stride_legal", lambda *_: True)
    with pytest.raises(ascend.AscendError, match=r"TLOAD has a row stride of 152,064.* 65,535"):
        ascend.compile(lambda *arrays: last_logits(*arrays), x, weight)


def test_a_row_is_broadcast_over_rows_of_256_blocks(monkeypatch):
    x = integers(4, 2048)
    row = integers(1, 2048, seed=1)
    assert_safe_and_exact(as_kernel(jnp.multiply), (x, row), x * row)
    monkeypatch.setattr(core_placement, "fit_fields", lambda body: body)
    with pytest.raises(ascend.AscendError, match="TCOLEXPANDMUL takes up to 255 rows of 8,160"):
        ascend.compile(as_kernel(jnp.multiply), x, row)


def test_rows_that_lie_8_gib_apart_are_moved_one_at_a_time():
    call = pl.pallas_call(
        lambda x_ref, out_ref: out_ref.set(x_ref[...]),
        jax.ShapeDtypeStruct((2, 8), "f"),
        grid=(1,),
        in_specs=[pl.BlockSpec((2, 8), lambda i: (0, 1))],
    )
    [program] = ascend.compile(call, jax.ShapeDtypeStruct((2, 2**31), "f"))
    loads = [x.window for x in walk(program.vector) if getattr(x, "name", None) == "TLOAD"]
    assert [(x.offset, x.shape) for x in loads] == [(8, (1, 8)), (2**31 + 8, (1, 8))]


# An instruction at a limit, what takes it past the limit, and the fault.
LIMITS = {
    "a load to L1": ("TLOAD L1[0 f32 2x8/16], @x[0 f32 2x8/{}]", 65535, 65536, "row stride"),
    "no stride to L1": ("TLOAD L1[0 f32 2x8/16], @x[0 f32 2x8/{}]", 1, 0, "row stride"),
    "a negative gap": ("TLOAD UB[0 f32 2x8/8], @x[0 f32 2x8/{}]", 8, 7, "row stride"),
    "a long gap": ("TSTORE @y[0 f32 2x8/{}], UB[0 f32 2x8/8]", 2**30 - 1, 2**30, "row stride"),
    "rows as repeats": (
        "TCOLEXPANDADD UB[32 f32 {0}x8/8], UB[32 f32 {0}x8/8], UB[0 f32 1x8/8]",
        *(255, 256, "up to 255 rows"),
    ),
    "the source's pitch": (
        "TCOLEXPANDADD UB[32 f32 2x8/8], UB[512 f32 2x8/{}], UB[0 f32 1x8/8]",
        *(8, 16, "one pitch"),
    ),
    "a last batch of rows": (
        "TROWEXPANDADD UB[2048 f32 {0}x8/8], UB[2048 f32 {0}x8/8], UB[0 f32 {0}x1/480T]",
        *(472, 473, "would pass the end"),
    ),
    "a transpose's scratch": (
        "TTRANS UB[0 f32 8x9/16], UB[512 f32 9x8/8], UB[1024 f32 8x{0}/16]",
        *(16, 9, "512 bytes of scratch"),
    ),
    "repeats of int4": (
        "TCVT_UNPACK UB[512 f16 1x{0[1]}/256], UB[0 i8 1x{0[0]}/128], RINT",
        *((128, 256), (96, 192), "shorter than 128"),
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_checker_refuses_an_instruction_just_past_a_limit(name):
    text, legal, illegal, fault = LIMITS[name]

    def faults(value):
        program = vector_program(text.format(value))
        if "L1" in text:
            program = replace(program, cube=program.vector[0].body, vector=())
        return [x.message for x in ascend.check(program) if x.kind == "illegal"]

    assert faults(legal) == []
    [message] = faults(illegal)
    assert fault in message


# The Fixpipe's scaling.


def quantised(x, low=-128):
    return jnp.clip(jnp.round(x), low, 127).astype(jnp.int8)


EPILOGUES = {
    "to float16": (np.int8, lambda x: (x.astype("f") * 0.3125).astype(jnp.float16), True),
    "to int8": (np.int8, lambda x: quantised(x * (3 / 512)), True),
    "from float32": (np.float16, lambda x: quantised(x / 128), True),
    "a long mantissa": (np.int8, lambda x: quantised(x * (2049 / 2**18)), False),
    "a narrower clip": (np.int8, lambda x: quantised(x / 128, low=-127), False),
    "no rounding": (np.int8, lambda x: (x / 128).astype(jnp.int8), False),
    "float32 to float16": (np.float16, lambda x: (x * 0.5).astype(jnp.float16), False),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_the_fixpipe_scales_a_product_only_if_no_number_changes(name):
    dtype, epilogue, is_fused = EPILOGUES[name]
    wide = jnp.int32 if dtype == np.int8 else jnp.float32

    def function(a, b):
        return epilogue(jnp.dot(a, b, preferred_element_type=wide))

    a = integers(40, 64, dtype=dtype, most=100)
    b = integers(64, 72, dtype=dtype, most=100, seed=1)
    program = assert_safe_and_exact(as_kernel(function), (a, b), jax.jit(function)(a, b))
    assert ("TSTORE_SCALED" in names(program.cube)) == (program.vector == ()) == is_fused
