"""Prefetching into L2, and factors that are held in L1."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from ascend_xla_backend.kernel.ir.parser import parse_kernel
from ascend_xla_backend.kernel.ir.printer import format_kernel
from ascend_xla_backend.kernel.passes.place import prefetching
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.program.program import Instruction
from tests.backend.kernel.support import CHIP, PACKED, kernel, lines, run, section
from tests.backend.support import as_kernel, emulated

HEADER = f"operand big f32[{2**24}]\n{PACKED}\nparallel g < {{}}\nparallel k < {{}}"
GEMM = "gemm @y[0 f32 1x64/64], @x[0 f32 1x1024/1024], @big[{} f32 64x1024/1024] {{transposed=NT}}"
TWO_GROUPS = replace(CHIP, groups=2)


def placed(body, steps=100, sharers=1):
    return run("place", kernel("machine", HEADER.format(steps, sharers), body=body))


def test_the_vector_cores_fetch_half_each_of_the_cubes_next_block():
    before = placed(GEMM.format("65536*g"))
    assert format_kernel(parse_kernel(format_kernel(before))).count("\nstreamed big\n") == 1
    after = run("prefetch", before)
    vector = """
        for job from group to 100 by 20:
          handshake {waits signals}
          n0_0 = lt job+20, 100
          TPREFETCH UB[0 f32 4x1024/1024], @big[65536*job+32768*lane+1310720 f32 32x1024/1024 rows<=32*n0_0]
          pipe_barrier ALL
    """  # noqa: E501
    assert section(after, "vector") == lines(vector)
    assert section(after, "cube").splitlines()[1].strip() == "handshake {waits signals}"


@pytest.mark.parametrize(
    ("body", "steps", "sharers", "chip"),
    [
        (GEMM.format("65536*g"), 20, 1, CHIP),
        (GEMM.format("65536*g"), 100, 3, CHIP),
        (GEMM.format("65536*g").replace("1x64/64", "1x4/4").replace("64x", "4x"), 100, 1, CHIP),
        (GEMM.format("65536*g"), 100, 1, replace(CHIP, l2_mib=8)),
        ("s = load @m[g i32 1x1/1]\n" + GEMM.format("s"), 100, 1, CHIP),
    ],
    ids=["one iteration", "shared by steps", "small", "overflows L2", "address is written"],
)
def test_nothing_is_prefetched_where_it_cannot_pay(body, steps, sharers, chip):
    before = placed(body, steps, sharers)
    assert run("prefetch", before, chip) is before


def paged_sums(counts, table, x, pages):
    """Sums relu(x @ page.T) over the first `counts[i]` pages of each row of a table."""

    def body(counts_ref, table_ref, x_ref, pages_ref, y_ref):
        row, step = pl.program_id(0), pl.program_id(2)

        @pl.when(step == 0)
        def begin():
            y_ref[...] = jnp.zeros_like(y_ref)

        @pl.when(step < counts_ref[row])
        def add():
            page = pages_ref[table_ref[row, step], pl.ds(32 * pl.program_id(1), 32)]
            y_ref[...] += jnp.maximum(x_ref[...] @ page.T, 0)

    result = pl.BlockSpec((None, None, 1, 32), lambda row, half, *_: (row, half, 0, 0))
    operands = [pl.BlockSpec(memory_space=pl.ANY)] * 2
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((len(table), 2, 1, 32), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(2, (len(table), 2, counts.max()), operands, result),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
    )(counts, table, x, pages)


def test_a_prefetch_follows_a_page_table_and_never_its_unused_entries(monkeypatch):
    random = np.random.default_rng(0)
    counts = np.int32([3, 0, 1, 4, 2, 4, 1])
    is_used = np.arange(4) < counts[:, None]
    table = np.int32(np.where(is_used, np.cumsum(is_used).reshape(-1, 4) - 1, 10**6))
    x = np.float32(random.integers(-2, 3, (1, 2048)))
    pages = np.float32(random.integers(-2, 3, (counts.sum(), 64, 2048)))
    arguments = counts, table, x, pages
    expected = [
        np.maximum(pages[row[:n]] @ x[0], 0).sum(0) for row, n in zip(table, counts, strict=True)
    ]

    def program_and_time():
        [call] = ascend.record(lambda *arrays: paged_sums(*arrays), *arguments)
        scalars = call.operands[:3]
        assert ascend.check(call.program, scalars) == []
        return str(call.program), ascend.profile(call.program, scalars).time_us

    with ascend.emulate(TWO_GROUPS):
        np.testing.assert_array_equal(emulated(paged_sums, *arguments).reshape(7, 64), expected)
        text, time = program_and_time()
        assert "TPREFETCH" in text
        monkeypatch.setattr(prefetching, "LEAST_GAIN", np.inf)
        text, time_without = program_and_time()
    assert "TPREFETCH" not in text and time < time_without


def test_a_matrix_that_two_matmuls_read_is_loaded_once():
    def keys_then_values(q, page):
        scores = jnp.dot(q, page.T, preferred_element_type=jnp.float32)
        weights = (scores > 0).astype(q.dtype)
        return jnp.dot(weights, page[:, :512], preferred_element_type=jnp.float32)

    random = np.random.default_rng(0)
    arrays = [np.float16(random.integers(-2, 3, (rows, 576))) for rows in (4, 128)]
    function = as_kernel(keys_then_values)
    np.testing.assert_array_equal(emulated(function, *arrays), keys_then_values(*arrays))
    [call] = ascend.record(function, *arrays)
    loads = (x for x in walk(call.program.cube) if isinstance(x, Instruction) and x.name == "TLOAD")
    page = call.program.operands[1]
    assert {x.window.shape for x in loads if x.window.tensor is page} == {(128, 576)}
