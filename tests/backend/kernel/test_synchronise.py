import random

import pytest

import ascend_xla_backend as ascend
from tests.backend.kernel.support import lines, placed, run, section


def assert_synchronised(before, after):
    assert section(run("synchronise", placed(vector=before)), "vector") == lines(after)


def test_synchronise_orders_only_the_instructions_whose_bytes_meet():
    before = """
        TLOAD UB[0 f32 1x8/8], @x[0 f32 1x8/8]
        TEXPANDS UB[32 f32 1x8/8], 1.0
        TEXP UB[0 f32 1x8/8], UB[0 f32 1x8/8]
        TLOG UB[0 f32 1x8/8], UB[0 f32 1x8/8]
    """
    after = """
        TLOAD UB[0 f32 1x8/8], @x[0 f32 1x8/8]
        set_flag MTE2, V, 0
        TEXPANDS UB[32 f32 1x8/8], 1.0
        wait_flag MTE2, V, 0
        TEXP UB[0 f32 1x8/8], UB[0 f32 1x8/8]
        pipe_barrier V
        TLOG UB[0 f32 1x8/8], UB[0 f32 1x8/8]
        pipe_barrier ALL
    """
    assert_synchronised(before, after)


def test_synchronise_waits_for_the_cube_only_when_its_result_is_read():
    before = """
        gemm @y[0 f32 16x16/16], @x[0 f32 16x16/16], @w[0 f32 16x16/16] {waits signals}
        TLOAD UB[0 f32 1x8/8], @x[0 f32 1x8/8]
        TLOAD UB[32 f32 1x8/8], @y[0 f32 1x8/8]
    """
    after = """
        signal_core MTE3, 0
        TLOAD UB[0 f32 1x8/8], @x[0 f32 1x8/8]
        wait_core 1
        TLOAD UB[32 f32 1x8/8], @y[0 f32 1x8/8]
        pipe_barrier ALL
    """
    assert_synchronised(before, after)


def test_synchronise_carries_a_flag_from_one_iteration_to_the_next():
    before = """
        for i from 0 to 4 by 1:
          TLOAD UB[0 f32 1x8/8], @x[8*i f32 1x8/8]
          TSTORE @y[8*i f32 1x8/8], UB[0 f32 1x8/8]
    """
    after = """
        set_flag MTE3, MTE2, 4
        for i from 0 to 4 by 1:
          wait_flag MTE3, MTE2, 4
          TLOAD UB[0 f32 1x8/8], @x[8*i f32 1x8/8]
          set_flag MTE2, MTE3, 0
          wait_flag MTE2, MTE3, 0
          TSTORE @y[8*i f32 1x8/8], UB[0 f32 1x8/8]
          set_flag MTE3, MTE2, 4
        wait_flag MTE3, MTE2, 4
        pipe_barrier ALL
    """
    assert_synchronised(before, after)


def test_synchronise_knows_that_a_carried_wait_implies_the_loads_before_it():
    before = """
        for i from 0 to 4 by 1:
          TLOAD UB[0 f32 1x8/8], @x[8*i f32 1x8/8]
          TEXP UB[32 f32 1x8/8], UB[0 f32 1x8/8]
          TSTORE @y[8*i f32 1x8/8], UB[32 f32 1x8/8]
    """
    after = section(run("synchronise", placed(vector=before)), "vector")
    assert [line for line in after.splitlines() if "barrier" in line] == ["pipe_barrier ALL"]


@pytest.mark.parametrize(
    ("read", "written"),
    [
        ("8*i f32 1x8/8", "8*i+24 f32 1x8/8"),
        ("-8*i+128 f32 1x8/8", "-8*i+104 f32 1x8/8"),
        ("8*i f32 2x8/128", "8*i+152 f32 2x8/128"),
    ],
)
def test_synchronise_orders_a_load_after_a_store_of_several_iterations_before(read, written):
    rows = read.split()[-1].partition("x")[0]
    before = f"""
        if lane:
          for i from 0 to 8 by 1:
            TLOAD UB[0 f32 {rows}x8/8], @y[{read}]
            TEXPANDS UB[256 f32 {rows}x8/8], 1.0
            TSTORE @y[{written}], UB[256 f32 {rows}x8/8]
    """
    program = run("synchronise", placed(vector=before))
    assert [x for x in ascend.check(program) if x.severity == "error"] == []


def random_loop(core, draw):
    """A loop whose instructions share a few tiles, and windows that move through one array."""

    def window(shape):
        start = 16 * draw.randrange(5) + 1024
        return f"@y[{draw.choice(['16*i+', '16*i+', '-16*i+', ''])}{start} f32 {shape}]"

    def tile(buffer, shape="16x16/16"):
        return f"{buffer}[{(32 if buffer == 'UB' else 1024) * draw.randrange(4)} f32 {shape}]"

    def vector():
        a, b = tile("UB", "1x16/16"), tile("UB", "1x16/16")
        place = window("1x16/16")
        return [f"TLOAD {a}, {place}", f"TSTORE {place}, {a}", f"TEXP {a}, {b}"]

    def cube():
        return [
            f"TLOAD {tile('L1')}, {window('16x16/128')}",
            f"TEXTRACT {tile(draw.choice(['L0A', 'L0B']))}, {tile('L1')}",
            f"TMATMUL_ACC {tile('L0C')}, {tile('L0A')}, {tile('L0B')}",
            f"TSTORE {window('16x16/128')}, {tile('L0C')}",
        ]

    choices = vector if core == "vector" else cube
    body = [f"    {draw.choice(choices())}" for _ in range(draw.randrange(2, 14))]
    guard = "if lane:" if core == "vector" else "if 1:"
    return "\n".join([guard, "  for i from 0 to 4 by 1:", *body])


@pytest.mark.parametrize("core", ["vector", "cube"])
def test_synchronise_leaves_no_race_in_a_random_loop(core):
    for seed in range(100):
        loop = random_loop(core, random.Random(seed))
        program = run("synchronise", placed(**{core: loop}))
        assert {x.kind for x in ascend.check(program)} <= {"uninitialised", "unwritten"}, loop
