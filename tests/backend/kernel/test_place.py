from tests.backend.kernel.support import PACKED, lines, machine, placed, run, section

GEMM = "gemm @y[256*g f32 16x16/16], @x[0 f32 16x16/16], @w[0 f32 16x16/16]"
LOAD = "TLOAD UB[0 f32 1x8/8], @y[256*g f32 1x8/8]"


def place(body, steps):
    return run("place", machine(body, f"{PACKED}\nparallel g < {steps}"))


def test_place_deals_vector_work_to_both_lanes_of_every_group():
    kernel = place(LOAD, steps=100)
    vector = """
        for job from group+20*lane to 100 by 40:
          TLOAD UB[0 f32 1x8/8], @y[256*job f32 1x8/8]
    """
    assert (kernel.groups, kernel.cube) == (20, ())
    assert section(kernel, "vector") == lines(vector)


def test_place_needs_no_handshake_for_the_cube_alone():
    kernel = place(GEMM, steps=3)
    cube = """
        for job from group to 3 by 3:
          gemm @y[256*job f32 16x16/16], @x[0 f32 16x16/16], @w[0 f32 16x16/16]
    """
    assert (kernel.groups, kernel.vector) == (3, ())
    assert section(kernel, "cube") == lines(cube)


def test_place_has_the_cube_serve_both_lanes_in_one_handshake():
    kernel = place(f"{GEMM}\n{LOAD}", steps=40)
    factors = "@x[0 f32 16x16/16], @w[0 f32 16x16/16]"
    cube = f"""
        for job from group to 20 by 20:
          gemm @y[512*job f32 16x16/16], {factors} {{waits}}
          gemm @y[512*job+256 f32 16x16/16], {factors} {{signals}}
    """
    vector = f"""
        for job from group to 20 by 20:
          gemm @y[512*job+256*lane f32 16x16/16], {factors} {{waits signals}}
          TLOAD UB[0 f32 1x8/8], @y[512*job+256*lane f32 1x8/8]
    """
    assert section(kernel, "cube") == lines(cube)
    assert section(kernel, "vector") == lines(vector)


def test_place_keeps_a_lane_with_no_step_in_the_handshake():
    vector = section(place(f"{GEMM}\n{LOAD}", steps=3), "vector")
    assert vector.endswith("else:\n    handshake {waits signals}")


def test_lower_matmuls_loads_inputs_before_it_waits_for_the_vector_cores():
    gemm = "gemm @y[0 f32 16x16/16], @workspace[0 f32 16x32/32], @w[0 f32 16x32/32]"
    after = """
        TLOAD L1[0 f32 16x32/32], @w[0 f32 16x32/32]
        wait_core 0
        TLOAD L1[2048 f32 16x32/32], @workspace[0 f32 16x32/32]
        TEXTRACT L0A[0 f32 16x32/32], L1[2048 f32 16x32/32]
        TEXTRACT L0B[0 f32 32x16/16], L1[0 f32 32x16/32T]
        TMATMUL L0C[0 f32 16x16/16], L0A[0 f32 16x32/32], L0B[0 f32 32x16/16]
        TSTORE @y[0 f32 16x16/16], L0C[0 f32 16x16/16]
        signal_core FIX, 1
    """
    kernel = run("lower_matmuls", placed(cube=gemm + " {transposed=NT waits signals}"))
    assert section(kernel, "cube") == lines(after)


def test_lower_matmuls_sums_products_in_the_accumulator():
    x = "@x[0 f32 16x16/16]"
    w = "@w[0 f32 16x16/16]"
    kernel = run("lower_matmuls", placed(cube=f"gemm @y[0 f32 16x16/16], {x}, {w}, {w}, {x}"))
    names = [instruction.name for instruction in kernel.cube if instruction.name != "TEXTRACT"]
    assert names == ["TLOAD", "TLOAD", "TMATMUL", "TMATMUL_ACC", "TSTORE"]
