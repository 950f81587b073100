"""Exports, and what Huawei's headers make of them."""

import os
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from kernel_cases import CASES

import ascend_xla_backend as ascend
from ascend_xla_backend.exporter.kernel import kernel_header
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.program.instructions import INSTRUCTIONS, form_of
from ascend_xla_backend.program.program import Instruction
from tests.backend.instruction_cases import all_cases
from tests.backend.random_kernels import RandomKernel
from tests.backend.support import as_kernel, emulated, normal

needs_headers = pytest.mark.skipif(
    "PTO_INCLUDE" not in os.environ,
    reason="needs Huawei's PTO headers in PTO_INCLUDE and g++ 14 in PTO_CXX; .ci/run fetches both",
)


def every_instruction(x, y, counts):
    """Built so that each instruction has a visible effect on the result."""
    row, column, size = y[:1], y[:, :1], abs(x) + 1
    total = jnp.maximum(x, y) * jnp.minimum(x, 0.5) - jnp.maximum(jnp.minimum(x, y), -1) / size
    total += ((x + row) * row - row) / size[:1] + ((y + column) * column - column) / size[:, :1]
    total += jnp.exp(x) + jnp.log(size) + jnp.sqrt(size) + 2 / size + x / 3 + jnp.floor(4 * y)
    total += x.sum(0) + y.max(0) + (x.sum(1) * y.max(1))[:, None] + jnp.where(x < y, x, row)
    total += (counts * counts[:, :1] + counts[:1]).astype(jnp.float32) + (x.T * 2).T * 3
    total += lax.dynamic_slice(y, (jnp.argmax(x[0, :8]), 0), (1, 200))
    total += jnp.concatenate([x[:8] + 1, y[8:] + 2])
    return (
        total
        + ((x @ y.T) @ x + x @ (y.T @ x)) / 64
        + ((x.T @ y) @ (y.T @ y).T)[:24] / 4096
        + chained(x, y)
    )


def chained(x, y):
    """Deep enough that each factor is taken from L1 in windows, either way round."""
    x, y = (z.astype(jnp.bfloat16) for z in (x > 0, y > 0))
    outer = jnp.dot(x.T, y)[:, :24]
    square = jnp.dot(x, y.T)
    return (
        jnp.dot(square, x, preferred_element_type=jnp.float32)
        + jnp.dot(outer.T, jnp.dot(y.T, x), preferred_element_type=jnp.float32)
    ) / 4096


def instruction_call():
    arrays = normal(24, 200), normal(24, 200, seed=1), np.int32(normal(24, 200, seed=2) * 2)
    return ascend.record(as_kernel(every_instruction), *arrays)[0]


def narrow_types(words, shorts, codes, nibbles):
    """Bit operations, and each kind of type in and out."""
    mixed = (words >> 4 & 0xF0F) ^ (words << (words[:, :1] & 7)) | (words[:1] >> 31)
    weights = nibbles.astype(jnp.float32) * codes.astype(jnp.float32)
    return (
        mixed + lax.population_count(words),
        jnp.maximum(shorts, shorts[:1]) * 3,
        (words % 1000).astype(jnp.uint16),
        (weights * 20).astype(jnp.uint8),
        weights.astype(jnp.int4),
        weights.astype(codes.dtype),
    )


def narrow_types_call():
    words = np.random.default_rng(0).integers(0, 2**32, (6, 80), np.uint32)
    codes = normal(6, 80).astype(jnp.float8_e4m3fn)
    arrays = words, words.astype(np.int16), codes, words.astype(jnp.int4)
    return ascend.record(as_kernel(narrow_types), *arrays)[0]


def permutations(x):
    values, places = lax.top_k(x, 8)
    order = jnp.argsort(jnp.round(x[:, :100]), axis=1)
    return values, places, order, jnp.take_along_axis(x, order, 1), x[:, ::2], x[:, ::-1]


def permutations_call():
    return ascend.record(as_kernel(permutations), normal(6, 256))[0]


def updates_call():
    """Atomic adds from several groups, a scaled product that overhangs its array, and printing."""

    def kernel(a_ref, b_ref, _, sums_ref, product_ref):
        product = jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.int32)
        product_ref[...] = (product.astype(jnp.float32) * 0.125).astype(jnp.float16)
        row = b_ref[pl.program_id(0)].astype(jnp.float32)
        plgpu.atomic_add(sums_ref, (slice(None),), row, mask=jnp.arange(40) < 37)
        pl.debug_print("step {}", pl.program_id(0))

    start = normal(40)
    call = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((40,), "f"), jax.ShapeDtypeStruct((150, 40), jnp.float16)],
        grid=5,
        in_specs=[pl.BlockSpec((32, 64), lambda i: (i, 0)), pl.BlockSpec(), pl.BlockSpec()],
        out_specs=[pl.BlockSpec(), pl.BlockSpec((32, 40), lambda i: (i, 0))],
        input_output_aliases={2: 0},
    )
    return ascend.record(call, np.int8(normal(150, 64) * 9), np.int8(normal(64, 40) * 9), start)[0]


def cases_call():
    return ascend.Call(all_cases().program(), all_cases().operands)


def make(folder, *arguments, environment=None):
    """Unoptimised, since compiling takes far longer than these small kernels run."""
    options = f"CXX={os.environ.get('PTO_CXX', 'g++')}", "JOBS=1", "OPTIMISE=-O0"
    command = ["make", "-s", "-C", folder, *options, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, env=environment)


def assert_passes_both_checks(call, folder):
    ascend.export(call.program, folder, call.operands)
    for target, verdict in (("simulate", "PASS"), ("legality", "accepted every instruction")):
        result = make(folder, target)
        assert result.returncode == 0 and verdict in result.stdout, (
            result.stdout + result.stderr[-3000:]
        )


def test_two_programs_have_every_form_of_every_instruction():
    programs = instruction_call().program, all_cases().program()
    statements = (x for program in programs for x in walk(program.cube + program.vector))
    instructions = (x for x in statements if isinstance(x, Instruction))
    used = {(x.name, form_of(x)) for x in instructions}
    assert [
        (name, form.operands)
        for name, forms in INSTRUCTIONS.items()
        for form in forms
        if (name, form) not in used
    ] == []


def test_an_export_keeps_loops_as_loops_and_holds_the_emulators_results(tmp_path):
    arguments = normal(16, 20480), normal(20480, 16)
    function = as_kernel(jnp.dot)
    [call] = ascend.record(function, *arguments)
    folder = ascend.export(call.program, tmp_path / "out", call.operands)
    source = (folder / "kernel.h").read_text()
    assert "for (int64_t c0 = 0; c0 < 20480; c0 += 1024)" in source and "// support.py:" in source
    stored = np.fromfile(folder / "vectors" / f"{call.program.results[0].name}.out.bin", np.float32)
    np.testing.assert_array_equal(stored, emulated(function, *arguments).ravel())
    assert (folder / "program.txt").read_text() == str(call.program)


def test_an_export_overwrites_nothing_and_leaves_nothing_if_it_fails(tmp_path):
    [program] = ascend.compile(as_kernel(jnp.exp), normal(4, 4))
    ascend.export(program, tmp_path / "first")
    with pytest.raises(ascend.AscendError, match="already exists"):
        ascend.export(program, tmp_path / "first")
    racy = ascend.parse(re.sub(r".*_flag MTE2, V.*\n", "", str(program)))
    with pytest.raises(ascend.AscendError, match="not safe to export"):
        ascend.export(racy, tmp_path / "second")
    assert [path.name for path in tmp_path.iterdir()] == ["first"]


def test_a_single_row_is_exported_without_its_arrays_stride(tmp_path):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    corner = pl.BlockSpec((1, 64), lambda i: (1, 0))
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 64), "f"), grid=1, in_specs=[corner])
    [program] = ascend.compile(call, normal(2, 66560))
    assert "load<64>(" in kernel_header(program)


def test_what_a_kernel_prints_stays_out_of_the_code():
    header = kernel_header(all_cases().program())
    assert "// The kernel prints here" in header and "#error" not in header


def test_names_from_the_user_stay_out_of_the_code(tmp_path):
    source = "def kernel(constants, é_ref, constants_0):\n    constants_0[...] = é_ref[...]"
    names = {}
    exec(compile(source, 'a\\\n#error "x".py', "exec"), names)
    call = pl.pallas_call(names["kernel"], jax.ShapeDtypeStruct((2, 2), "f"), name="9 */ bad; name")
    [program] = ascend.compile(call, normal(2, 2), normal(2, 2))
    text = (ascend.export(program, tmp_path / "out") / "kernel.h").read_text()
    assert "#error" not in text and "\\" not in text and "kernel_9_bad_name_kernel" in text
    assert str(ascend.parse(str(program))) == str(program)


@needs_headers
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(x, jnp.bfloat16) for x in CASES] + [(x, jnp.float32) for x in ("kda_chunked", "mla_decode")],
)
def test_lings_kernels_pass_both_checks(tmp_path, case, dtype):
    function, arguments = CASES[case](dtype, "ascend")
    firsts = {x.program.name: x for x in reversed(ascend.record(function, *arguments))}
    for name, call in firsts.items():
        assert_passes_both_checks(call, tmp_path / name)
        table = (tmp_path / name / "arguments.h").read_text()
        assert dtype == jnp.bfloat16 or set(re.findall(r"true, ([\d.e-]+)}", table)) == {"1e-05"}


@needs_headers
@pytest.mark.slow
@pytest.mark.parametrize("call", [instruction_call, cases_call])
def test_every_instruction_passes_both_checks_and_all_three_passes(tmp_path, call):
    assert_passes_both_checks(call(), tmp_path / "out")
    result = make(tmp_path / "out", "passes")
    assert result.returncode == 0, result.stderr[-3000:]


@needs_headers
@pytest.mark.slow
@pytest.mark.parametrize("call", [narrow_types_call, permutations_call])
def test_kernels_of_bits_and_sorts_pass_both_checks(tmp_path, caplog, call):
    assert_passes_both_checks(call(), tmp_path / "out")
    assert caplog.text == ""


@needs_headers
@pytest.mark.slow
def test_a_masked_atomic_passes_both_checks_though_the_interpreter_cannot_run_it(tmp_path, caplog):
    assert_passes_both_checks(updates_call(), tmp_path / "out")
    [warning] = caplog.messages
    assert "it cannot run this kernel (NotImplementedError)" in warning


@needs_headers
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_random_kernel_passes_both_checks(tmp_path, seed):
    kernel = RandomKernel(seed)
    [call] = ascend.record(kernel.with_pallas, kernel.table, kernel.x, target=kernel.chip)
    assert_passes_both_checks(call, tmp_path / "out")


@needs_headers
@pytest.mark.slow
def test_both_checks_can_fail(tmp_path):
    [program] = ascend.compile(as_kernel(lambda x, y: x + y), normal(16, 16), normal(16, 16))
    header = ascend.export(program, tmp_path / "out") / "kernel.h"
    source = header.read_text()
    header.write_text(source.replace("TADD(", "TSUB("))
    assert "FAIL" in make(header.parent, "simulate").stdout
    header.write_text(source.replace("float", "bfloat16_t"))
    assert "static assertion failed" in make(header.parent, "legality").stderr


def padded_product(x, y):
    return x @ y


def quantised(x, _):
    return (x * 300).astype(jnp.int8)


@needs_headers
@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "file", "remedy", "without", "target", "complaint"),
    [
        (padded_product, "kernel.h", r" \w+\.SetKAligned\(true\);", "", "legality", "padding of K"),
        (quantised, "kernel.h", ", SaturationMode::ON", "", "simulate", "error inf"),
        (quantised, "support.h", "HAS_TILES 0", "HAS_TILES 1", "passes", "does not name a type"),
        (quantised, "kernel.h", "#if HAS_TILES\n", "#if 1\n", "passes", "set_ffts_base_addr"),
    ],
)
def test_an_export_check_fails_without_a_remedy(
    tmp_path, function, file, remedy, without, target, complaint
):
    [call] = ascend.record(as_kernel(function), normal(64, 24), normal(24, 64))
    folder = ascend.export(call.program, tmp_path / "out", call.operands)
    assert make(folder, target).returncode == 0
    (folder / file).write_text(re.sub(remedy, without, (folder / file).read_text()))
    result = make(folder, target)
    assert result.returncode != 0 and complaint in result.stdout + result.stderr
