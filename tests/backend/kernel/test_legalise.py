import pytest

from tests.backend.kernel.support import assert_keeps, assert_rewrites, run, tile


def test_broadcast_scalars_shares_a_value_that_decides_whether_a_matmul_runs():
    before = """
        %n: i32 1x1 = load @n[0 i32 1x1/1]
        extract wanted, %n
        if wanted:
          %x: f32 16x16 = load @x[0 f32 16x16/16]
          store_matmul @y[0 f32 16x16/16], %x, %x
    """
    after = """
        %0: i32 1x1 = load @n[0 i32 1x1/1]
        store @broadcast[0 i32 1x1/1], %0
        barrier
        wanted = load @broadcast[0 i32 1x1/1]
        barrier
        if wanted:
          %1: f32 16x16 = load @x[0 f32 16x16/16]
          store_matmul @y[0 f32 16x16/16], %1, %1
    """
    assert_rewrites("broadcast_scalars", before, after)


def test_broadcast_scalars_leaves_a_value_that_the_cube_does_not_need():
    body = """
        %0: i32 1x1 = load @n[0 i32 1x1/1]
        extract wanted, %0
        if wanted:
          store @m[0 i32 1x1/1], %0
    """
    assert_keeps("broadcast_scalars", body)


def test_localise_values_spills_a_result_and_rematerialises_a_load():
    before = """
        %x: f32 1x8 = load @x[0 f32 1x8/8]
        %e: f32 1x8 = exp %x
        for i from 0 to 4 by 1:
          %sum: f32 1x8 = add %x, %e
          store @y[8*i f32 1x8/8], %sum
    """
    after = """
        %0: f32 1x8 = load @x[0 f32 1x8/8]
        %1: f32 1x8 = exp %0
        store @temporary[0 f32 1x8/8], %1
        for i from 0 to 4 by 1:
          %2: f32 1x8 = load @x[0 f32 1x8/8]
          %3: f32 1x8 = load @temporary[0 f32 1x8/8]
          %4: f32 1x8 = add %2, %3
          store @y[8*i f32 1x8/8], %4
    """
    assert_rewrites("localise_values", before, after)


ON_INTEGERS = """
    %0: i32 1x8 = load @n[0 i32 1x8/8]
    %1: i32 1x8 = {}
    store @m[0 i32 1x8/8], %1
"""


def test_integers_divides_by_a_power_of_two_with_shifts():
    after = """
        %0: i32 1x8 = load @n[0 i32 1x8/8]
        %1: i32 1x8 = shr %0, 31
        %2: i32 1x8 = and %1, 7
        %3: i32 1x8 = add %0, %2
        %4: i32 1x8 = shr %3, 3
        store @m[0 i32 1x8/8], %4
    """
    assert_rewrites("integers", ON_INTEGERS.format("div %0, 8"), after)


def test_integers_keeps_what_the_chip_has():
    for operation in ("shl %0, 3", "shr_logical %0, 3", "and %0, 12", "or %0, %0"):
        assert_keeps("integers", ON_INTEGERS.format(operation))


def test_integers_wraps_a_narrowing_only_if_its_values_may_not_fit():
    narrowing = """
        %0: i32 1x8 = load @n[0 i32 1x8/8]
        %1: i32 1x8 = and %0, {}
        %2: i8 1x8 = convert %1
        store @m[0 i8 1x8/8], %2
    """
    assert_keeps("integers", narrowing.format(127))
    wrapped = run("integers", tile(narrowing.format(128)))
    assert [op.name for op in wrapped.body][2:-1] == ["shl", "shr", "convert"]


def test_offload_matmuls_passes_computed_tiles_through_memory_and_reads_inputs_in_place():
    before = """
        %x: f32 16x16 = load @x[0 f32 16x16/16]
        %e: f32 16x16 = exp %x
        %w: f32 16x16 = load @w[0 f32 16x16/16]
        %t: f32 16x16 = transpose %w
        %p: f32 16x16 = matmul %e, %t
        %r: f32 16x16 = log %p
        store @y[0 f32 16x16/16], %r
    """
    after = """
        %0: f32 16x16 = load @x[0 f32 16x16/16]
        %1: f32 16x16 = exp %0
        store @temporary[0 f32 16x16/16], %1
        gemm @temporary1[0 f32 16x16/16], @temporary[0 f32 16x16/16], @w[0 f32 16x16/16] {transposed=NT}
        %2: f32 16x16 = load @temporary1[0 f32 16x16/16]
        %3: f32 16x16 = log %2
        store @y[0 f32 16x16/16], %3
    """  # noqa: E501
    assert_rewrites("offload_matmuls", before, after)


def test_split_tiles_never_builds_the_large_tile():
    before = """
        %x: f32 200x8 = load @x[0 f32 200x8/8]
        %e: f32 200x8 = exp %x
        store @y[0 f32 200x8/8], %e
    """
    after = """
        %0: f32 128x8 = load @x[0 f32 128x8/8]
        %1: f32 72x8 = load @x[1024 f32 72x8/8]
        %2: f32 128x8 = exp %0
        %3: f32 72x8 = exp %1
        store @y[0 f32 128x8/8], %2
        store @y[1024 f32 72x8/8], %3
    """
    assert_rewrites("split_tiles", before, after)


@pytest.mark.parametrize(
    ("operation", "instruction"),
    [
        ("add %0, %1", "TCOLEXPANDADD %0, %1"),
        ("mul %1, %0", "TCOLEXPANDMUL %0, %1"),
        ("div %0, %1", "TCOLEXPANDDIV %0, %1"),
    ],
)
def test_legalise_broadcasts_a_row_within_the_instruction(operation, instruction):
    body = """
        %0: f32 4x8 = load @x[0 f32 4x8/8]
        %1: f32 1x8 = load @w[0 f32 1x8/8]
        %2: f32 4x8 = {}
        store @y[0 f32 4x8/8], %2
    """
    assert_rewrites("legalise", body.format(operation), body.format(instruction))


def test_legalise_computes_bfloat16_in_float32():
    before = """
        %b: bf16 4x16 = load @b[0 bf16 4x16/16]
        %r: bf16 4x16 = sub %b, 1.0
        store @b[0 bf16 4x16/16], %r
    """
    after = """
        %0: bf16 4x16 = load @b[0 bf16 4x16/16]
        %1: f32 4x16 = TCVT %0 {mode=RINT}
        %2: f32 4x16 = TADDS %1, -1.0
        %3: bf16 4x16 = TCVT %2 {mode=RINT}
        store @b[0 bf16 4x16/16], %3
    """
    assert_rewrites("legalise", before, after, header="result b bf16[64]")


def test_flatten_casts_one_long_row():
    before = """
        %h: f16 4x16 = load @h[0 f16 4x16/16]
        %f: f32 4x16 = TCVT %h {mode=RINT}
        store @y[0 f32 4x16/16], %f
    """
    after = """
        %0: f16 4x16 = load @h[0 f16 4x16/16]
        %1: f16 1x64 = reshape %0
        %2: f32 1x64 = TCVT %1 {mode=RINT}
        %3: f32 4x16 = reshape %2
        store @y[0 f32 4x16/16], %3
    """
    assert_rewrites("flatten", before, after)


def test_flatten_leaves_rows_that_are_padded():
    body = """
        %0: f16 4x10 = load @h[0 f16 4x10/10]
        %1: f32 4x10 = TCVT %0 {mode=RINT}
        store @y[0 f32 4x10/10], %1
    """
    assert_keeps("flatten", body)


def test_lay_out_keeps_an_aligned_slice_as_a_view_and_sends_another_through_memory():
    before = """
        %f: f32 1x16 = fill 1.0
        %aligned: f32 1x8 = slice %f {row=0 column=8}
        store @y[0 f32 1x8/8], %aligned
        %other: f32 1x8 = slice %f {row=0 column=3}
        store @y[8 f32 1x8/8], %other
    """
    after = """
        %0: f32 1x16 = TEXPANDS 1.0
        %1: f32 1x8 = slice %0 {row=0 column=8}
        store @y[0 f32 1x8/8], %1
        store @temporary[0 f32 1x16/16], %0
        %2: f32 1x8 = load @temporary[3 f32 1x8/16]
        store @y[8 f32 1x8/8], %2
    """
    assert_rewrites("lay_out", before, after)
