from dataclasses import replace

import pytest

from ascend_xla_backend.kernel.passes.allocate.unified_buffer import BufferOverflow
from tests.backend.kernel.support import CHIP, lines, machine, run, section, tile

TINY = replace(CHIP, ub_kib=2, ub_reserved_kib=0)


def test_allocate_overwrites_an_operand_that_is_not_needed_again():
    before = """
        %x: f32 4x8 = load @x[0 f32 4x8/8]
        %e: f32 4x8 = TEXP %x
        %s: f32 4x8 = TADD %x, %e
        store @y[0 f32 4x8/8], %s
    """
    after = """
        TLOAD UB[1920 f32 4x8/8], @x[0 f32 4x8/8]
        TEXP UB[1792 f32 4x8/8], UB[1920 f32 4x8/8]
        TADD UB[1920 f32 4x8/8], UB[1920 f32 4x8/8], UB[1792 f32 4x8/8]
        TSTORE @y[0 f32 4x8/8], UB[1920 f32 4x8/8]
    """
    assert section(run("allocate", tile(before), TINY)) == lines(after)


def test_allocate_spills_the_tile_that_is_needed_last():
    before = """
        %x: f32 1x256 = load @x[0 f32 1x256/256]
        %late: f32 1x256 = TEXP %x
        %w: f32 1x256 = load @w[0 f32 1x256/256]
        %soon: f32 1x256 = TLOG %w
        %f: f32 1x256 = TEXPANDS 1.0
        store @y[0 f32 1x256/256], %f
        store @y[256 f32 1x256/256], %soon
        store @y[512 f32 1x256/256], %late
    """
    after = """
        TLOAD UB[1024 f32 1x256/256], @x[0 f32 1x256/256]
        TEXP UB[1024 f32 1x256/256], UB[1024 f32 1x256/256]
        TLOAD UB[0 f32 1x256/256], @w[0 f32 1x256/256]
        TLOG UB[0 f32 1x256/256], UB[0 f32 1x256/256]
        TSTORE @temporary[0 f32 1x256/256], UB[1024 f32 1x256/256]
        TEXPANDS UB[1024 f32 1x256/256], 1.0
        TSTORE @y[0 f32 1x256/256], UB[1024 f32 1x256/256]
        TSTORE @y[256 f32 1x256/256], UB[0 f32 1x256/256]
        TLOAD UB[1024 f32 1x256/256], @temporary[0 f32 1x256/256]
        TSTORE @y[512 f32 1x256/256], UB[1024 f32 1x256/256]
    """
    assert section(run("allocate", tile(before), TINY)) == lines(after)


def test_allocate_refuses_a_tile_that_is_larger_than_the_buffer():
    body = """
        %0: f32 1x1024 = load @x[0 f32 1x1024/1024]
        store @y[0 f32 1x1024/1024], %0
    """
    with pytest.raises(BufferOverflow, match=r"needs 4\.0 KiB .* has 2 KiB free"):
        run("allocate", tile(body), TINY)


def test_allocate_keeps_pinned_scratch_at_the_top_of_the_buffer():
    before = """
        %0: f32 4x8 = load @x[0 f32 4x8/8]
        store @state[0 f32 4x8/8], %0
    """
    after = """
        TLOAD UB[7040 f32 4x8/8], @x[0 f32 4x8/8]
        TMOV UB[7168 f32 4x8/8], UB[7040 f32 4x8/8]
    """
    kernel = tile(before, "workspace state f32[4,8] pinned")
    assert section(run("allocate", kernel, replace(TINY, ub_kib=8))) == lines(after)


def test_pack_gives_each_lane_its_own_scratch_and_shares_equal_constants():
    header = "constant a f32[1,2] = 1,2\nconstant b f32[1,2] = 1,2\nworkspace s f32[2]\n"
    before = """
        TLOAD UB[0 f32 1x2/8], @a[0 f32 1x2/2]
        TLOAD UB[32 f32 1x2/8], @b[0 f32 1x2/2]
        TSTORE @t[0 f32 1x2/2], UB[0 f32 1x2/8]
        TSTORE @s[0 f32 1x2/2], UB[32 f32 1x2/8]
    """
    after = """
        TLOAD UB[0 f32 1x2/8], @constants[0 f32 1x2/2]
        TLOAD UB[32 f32 1x2/8], @constants[0 f32 1x2/2]
        TSTORE @workspace[256*lane+128 f32 1x2/2], UB[0 f32 1x2/8]
        TSTORE @workspace[256*lane f32 1x2/2], UB[32 f32 1x2/8]
    """
    packed = run("pack", machine(before, header + "temporary t f32[2]"))
    assert section(packed) == lines(after)
    assert packed.packed.workspace.size == 2 * 1024
    assert packed.packed.constants.data.view("f4")[:2].tolist() == [1, 2]
