from tests.backend.kernel.support import assert_keeps, assert_rewrites, run, tile


def test_list_schedule_starts_the_cube_first_and_fills_the_wait():
    before = """
        %x: f32 1x8 = load @x[0 f32 1x8/8]
        store @y[0 f32 1x8/8], %x
        gemm @t[0 f32 16x16/16], @x[0 f32 16x16/16], @w[0 f32 16x16/16]
        %p: f32 16x16 = load @t[0 f32 16x16/16]
        store @y[256 f32 16x16/16], %p
        %w: f32 1x8 = load @w[0 f32 1x8/8]
        store @y[8 f32 1x8/8], %w
    """
    after = """
        gemm @t[0 f32 16x16/16], @x[0 f32 16x16/16], @w[0 f32 16x16/16]
        %0: f32 1x8 = load @x[0 f32 1x8/8]
        store @y[0 f32 1x8/8], %0
        %1: f32 1x8 = load @w[0 f32 1x8/8]
        store @y[8 f32 1x8/8], %1
        %2: f32 16x16 = load @t[0 f32 16x16/16]
        store @y[256 f32 16x16/16], %2
    """
    assert_rewrites("list_schedule", before, after, header="temporary t f32[16,16]")


def test_list_schedule_keeps_a_gemm_after_the_store_of_its_factor():
    body = """
        %0: f32 16x16 = TEXPANDS 1.0
        store @t[0 f32 16x16/16], %0
        gemm @y[0 f32 16x16/16], @t[0 f32 16x16/16], @w[0 f32 16x16/16]
    """
    assert_keeps("list_schedule", body, header="temporary t f32[16,16]")


def test_forward_l1_keeps_a_narrow_result_on_the_cube():
    before = """
        gemm @t[0 f16 16x16/16], @h[0 f16 16x16/16], @h[256 f16 16x16/16]
        gemm @y[0 f32 16x16/16], @t[0 f16 16x16/16], @h[512 f16 16x16/16]
    """
    after = """
        gemm @L1[32768*lane f16 16x16/16], @h[0 f16 16x16/16], @h[256 f16 16x16/16]
        gemm @y[0 f32 16x16/16], @L1[32768*lane f16 16x16/16], @h[512 f16 16x16/16]
    """
    assert_rewrites("forward_l1", before, after, header="temporary t f16[16,16]")


def test_forward_l1_leaves_a_result_that_a_vector_core_reads():
    body = """
        gemm @t[0 f16 16x16/16], @h[0 f16 16x16/16], @h[256 f16 16x16/16]
        %0: f16 16x16 = load @t[0 f16 16x16/16]
        %1: f32 16x16 = TCVT %0 {mode=RINT}
        store @y[0 f32 16x16/16], %1
    """
    assert_keeps("forward_l1", body, header="temporary t f16[16,16]")


def test_list_schedule_finishes_the_pieces_of_a_store_that_share_a_tile():
    before = """
        %a: f32 1x8 = load @x[0 f32 1x8/8]
        %b: f32 1x8 = load @x[8 f32 1x8/8]
        %p: f32 1x8 = TEXP %a
        %q: f32 1x8 = TEXP %b
        %r: f32 1x8 = TABS %p
        store @y[0 f32 1x8/8], %p  # k.py:1
        store @y[8 f32 1x8/8], %q  # k.py:1
        store @y[16 f32 1x8/8], %r  # k.py:1
    """
    scheduled = run("list_schedule", tile(before))
    assert [op.window.offset for op in scheduled.body if op.written] == [0, 16, 8]
