from tests.backend.kernel.support import assert_keeps, assert_rewrites, lines, run, section, tile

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
