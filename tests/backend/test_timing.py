"""The timing model, on Programs small enough to time by hand from the published costs."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import extend_chip, find_chip, shipped_names
from ascend_xla_backend.timing import engine
from ascend_xla_backend.validation.assembler import VECTOR_CORE, Assembler, window
from ascend_xla_backend.validation.kernels.elementwise import add, elementwise
from ascend_xla_backend.validation.kernels.gemm import gemm
from ascend_xla_backend.validation.kernels.instruction import repeated
from ascend_xla_backend.validation.kernels.loads import loads

CHIP = find_chip("910B3")


def changed(**figures):
    return extend_chip("changed", "910B3", figures)


def cycles(program):
    profile = ascend.profile(program)
    return (profile.time_us - profile.launch_us) * program.chip.clock_mhz


def each_more(build):
    """The cycles that one more turn costs."""
    return (cycles(build(300)) - cycles(build(100))) / 200


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        ((0x20000, 0, 0x10100), 22 + 64),
        ((0x10000, 0, 0x4000), 22 + 128),  # the sources share a bank group
        ((0x14100, 0, 0x10000), 22 + 128),
        ((0x10100, 0, 0x10100), 22 + 64),  # in place is free
    ],
)
def test_a_bank_conflict_doubles_an_adds_repeats(addresses, expected):
    cost = each_more(lambda n: repeated(CHIP, "TADD", "f32", 4096, n, addresses))
    assert cost == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(("dtype", "depth"), [("f16", 16), ("bf16", 16), ("i8", 32), ("f32", 4)])
def test_the_cube_multiplies_at_its_published_rate(dtype, depth):
    def build(turns):
        builder = Assembler("products", CHIP, 1)
        core = builder.cube
        left, right = core.tile("L0A", dtype, 64, 128), core.tile("L0B", dtype, 128, 64)
        total = core.tile("L0C", "i32" if dtype == "i8" else "f32", 64, 64)
        for _ in core.loop(turns):
            core.do("TMATMUL", total, left, right)
        return builder.program()

    assert each_more(build) == pytest.approx(4 * 4 * 128 / depth + 6)


def test_pipes_overlap_only_where_the_flags_let_them():
    single, double = (
        ascend.profile(elementwise(CHIP, add, "xy", (64, 8192), "f32", 1, 4096, buffers))
        for buffers in (1, 2)
    )
    assert single.traffic == double.traffic
    assert double.busiest["vector.MTE2"] > 0.98 > 0.95 > single.busiest["vector.MTE2"]
    assert double.time_us < single.time_us


def test_each_hand_off_between_cores_costs_its_latency():
    def rally(turns, chip):
        builder = Assembler("rally", chip, 1)
        for _ in builder.vector.loop(turns):
            builder.vector.do("signal_core", "MTE3", 0)
            builder.vector.do("wait_core", 1)
        for _ in builder.cube.loop(turns):
            builder.cube.do("wait_core", 0)
            builder.cube.do("signal_core", "FIX", 1)
        return builder.program()

    quick, slow = (changed(core_flag_cycles=latency) for latency in (100, 1100))
    assert each_more(lambda n: rally(n, slow)) - each_more(lambda n: rally(n, quick)) == 2000


def test_cores_share_hbm():
    def seconds_a_byte(cores):
        return (
            cycles(loads(CHIP, "UB", (5120, 4096), "f16", cores, (16, 4096))) / 1800e6 / 40 / 2**20
        )

    assert 1 / seconds_a_byte(40) == pytest.approx(1.6e12 * CHIP.speeds.hbm_efficiency, rel=0.02)
    assert 1 / seconds_a_byte(4) == pytest.approx(4 * 30.5 * 1800e6, rel=0.02)


@pytest.mark.parametrize(("l2_mib", "fetched_mib"), [(16, 8), (4, 24), (0, 24)])
def test_l2_saves_fetches_only_while_the_data_fits(l2_mib, fetched_mib):
    program = loads(changed(l2_mib=l2_mib), "UB", (1024, 4096), "f16", 8, (16, 4096), passes=3)
    traffic = ascend.profile(program).traffic
    assert (traffic.loaded, traffic.hbm_read) == (24 << 20, fetched_mib << 20)


def filling(name, dtype="f32", passes=1):
    """Each of 40 cores writes 1 MiB of a result, with the instruction `name`."""
    builder = Assembler("fill", CHIP, 20)
    y, core = builder.result("y", dtype, 40 * 64, 4096), builder.vector
    tile = core.tile("UB", dtype, 8, 4096)
    for _ in core.loop(passes):
        for row in core.loop(64, step=8):
            core.do(name, window(y, VECTOR_CORE * 64 + row, 0, tile.shape), tile)
    return ascend.profile(builder.program())


@pytest.mark.parametrize("passes", [1, 3])
def test_a_result_that_fits_l2_is_still_written_to_hbm_once(passes):
    profile = filling("TSTORE", passes=passes)
    assert (profile.traffic.hbm_read, profile.traffic.hbm_written) == (0, 40 << 20)
    assert profile.time_us - profile.launch_us > (40 << 20) / 1.6e6


def test_an_atomic_add_fetches_the_line_that_it_adds_to():
    traffic = filling("TSTORE_ADD", passes=2).traffic
    assert (traffic.stored, traffic.hbm_read, traffic.hbm_written) == (80 << 20, 40 << 20, 40 << 20)


def test_a_workspace_that_fits_l2_never_reaches_hbm():
    builder = Assembler("spill", CHIP, 1, workspace_bytes=4096)
    tile = builder.vector.tile("UB", "f32", 1, 1024)
    builder.vector.do("TSTORE", builder.scratch(0, "f32", 1, 1024), tile)
    assert ascend.profile(builder.program()).traffic.hbm_written == 0


@pytest.mark.parametrize(
    ("core", "kib", "misses"),
    [("vector", 15, 0), ("vector", 17, 136), ("cube", 31, 0), ("cube", 33, 264)],
)
def test_a_loop_is_fetched_again_each_time_only_if_it_overflows_its_cache(core, kib, misses):
    def build(iterations):
        builder = Assembler("long", CHIP, 1)
        stream = getattr(builder, core)
        for _ in stream.loop(iterations):
            for _ in range(kib * 256 - 5):  # of 4 bytes each, and the loop's own 5 make up the rest
                stream.let("copy", 0)
        return builder.program()

    assert cycles(build(3)) - cycles(build(2)) == pytest.approx(kib * 256 - 1 + 125 * misses)


def test_the_launch_cost_stops_growing_with_the_groups():
    one, four, ten, twenty = (
        ascend.profile(Assembler("empty", CHIP, groups).program()).time_us
        for groups in (1, 4, 10, 20)
    )
    assert 1.1 <= one <= 1.5  # as was measured for an empty kernel
    assert one < four < ten == twenty


@pytest.mark.parametrize("offset", [2**61 - 1, 2**62, 2**63 - 1, -(2**62)])
def test_an_address_too_large_for_64_bits_is_out_of_bounds(offset):
    builder = Assembler("far", CHIP, 1)
    x, tile = builder.operand("x", "f32", 4, 64), builder.vector.tile("UB", "f32", 1, 1)
    builder.vector.do("TLOAD", tile, window(x, 0, VECTOR_CORE + offset, tile.shape))
    with pytest.raises(ascend.AscendError, match="`x`"):
        ascend.profile(builder.program())


def test_short_and_misaligned_rows_are_slower():
    def load(columns, tile):
        return cycles(loads(CHIP, "UB", (512, columns), "f16", 2, tile))

    assert load(1024, (1, 64)) > 3 * load(1024, (64, 256))
    assert load(1023, (64, 256)) > 1.5 * load(1024, (64, 256))


@pytest.mark.parametrize("name", shipped_names())
def test_no_chip_beats_its_peak_and_each_comes_near_it(name):
    chip = find_chip(name)
    shape = 256 * chip.groups // 4, 2048, 4096
    profile = ascend.profile(gemm(chip, shape, (256, 512)))
    peak_us = np.prod(shape) / (4096 * chip.groups * chip.clock_mhz)
    assert profile.roofline.cube_us == pytest.approx(peak_us)
    assert peak_us < profile.time_us < 2 * peak_us


@settings(max_examples=25)
@given(st.integers(1, 40), st.sampled_from([64, 1000, 4096]), st.integers(1, 3), st.integers(1, 90))
def test_the_critical_path_adds_up_and_nothing_is_busier_than_always(cores, tile, buffers, rows):
    profile = ascend.profile(
        elementwise(CHIP, add, "xy", (rows, 2000), "f32", cores, tile, buffers)
    )
    path = sum(stall.time_us for stall in profile.critical_path)
    assert path + profile.launch_us == pytest.approx(profile.time_us)
    assert all(0 <= profile.busy[x] <= share <= 1 + 1e-9 for x, share in profile.busiest.items())
    assert (profile.traffic.loaded, profile.traffic.stored) == (rows * 16000, rows * 8000)
    assert profile.roofline_us <= profile.time_us


def test_a_long_critical_path_is_found_a_window_at_a_time(monkeypatch):
    program = gemm(CHIP, (256, 512, 1024), (128, 256))
    whole = ascend.profile(program).critical_path
    monkeypatch.setattr(engine, "PATH_WINDOW", 100)
    pieces = ascend.profile(program).critical_path
    assert [x.time_us for x in pieces] == pytest.approx([x.time_us for x in whole])


def counting(count, x):
    def kernel(count_ref, x_ref, y_ref):
        y_ref[...] = jax.lax.fori_loop(0, count_ref[0], lambda _, y: y * 1.5, x_ref[...])

    spec = pltpu.PrefetchScalarGridSpec(1, (1,))
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid_spec=spec)(count, x)


def test_values_that_steer_a_kernel_are_asked_for_unless_they_are_settled():
    x = jax.ShapeDtypeStruct((8, 128), "f")
    [program] = ascend.compile(counting, jax.ShapeDtypeStruct((1,), "i"), x)
    with pytest.raises(ascend.AscendError, match=r'Give them as scalars={"count": ...}'):
        ascend.profile(program)
    few, many = (ascend.profile(program, {"count": [n]}).time_us for n in (10, 1000))
    assert many > 10 * few
    [settled] = ascend.compile(lambda x: counting(np.zeros(1, "i") + 1000, x), x)
    assert ascend.profile(settled).time_us == many


def test_a_loop_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(engine, "MAX_EVENTS", 10_000)
    with pytest.raises(ascend.AscendError, match="still running after 10000 events"):
        ascend.profile(repeated(CHIP, "TADD", "f32", 64, 2**30))


def test_a_deadlock_and_an_overrun_are_errors():
    builder = Assembler("stuck", CHIP, 1)
    builder.cube.do("wait_core", 0)
    builder.vector.do("wait_core", 1)
    builder.cube.do("signal_core", "FIX", 1)
    builder.vector.do("signal_core", "MTE3", 0)
    with pytest.raises(ascend.AscendError, match="deadlock"):
        ascend.profile(builder.program())
    builder = Assembler("astray", CHIP, 1)
    x, tile = builder.operand("x", "f32", 4, 64), builder.vector.tile("UB", "f32", 1, 64)
    for row in builder.vector.loop(5):
        builder.vector.do("TLOAD", tile, window(x, row, 0, tile.shape))
    with pytest.raises(ascend.AscendError, match="`x`"):
        ascend.profile(builder.program())


def test_a_parsed_program_and_a_faster_clock():
    program = gemm(CHIP, (128, 256, 512), (128, 256))
    assert cycles(ascend.parse(str(program))) == cycles(program)
    fast = replace(program, chip=changed(clock_mhz=3600, hbm_gb_per_s=3200))
    assert cycles(fast) == pytest.approx(cycles(program))
