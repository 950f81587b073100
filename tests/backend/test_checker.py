"""Faults of each kind, in small hand-written programs."""

import textwrap

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend

LOAD = "TLOAD UB[0 f32 4x8/8], @x[0 f32 4x8/16]"
STORE = "TSTORE @y[64*lane+128*group f32 4x8/16], UB[0 f32 4x8/8]"
RELOAD = "TLOAD UB[256 f32 4x8/8], @y[64*lane+128*group f32 4x8/16]"


def flag(source, target, number=0):
    return f"set_flag {source}, {target}, {number}\nwait_flag {source}, {target}, {number}"


def nested(heading, *lines):
    return f"{heading}:\n" + textwrap.indent("\n".join(lines), "  ")


def program(*vector, cube=()):
    arrays = "operand n i32[1]\noperand x f32[16,16]\nresult y f32[16,16]\nworkspace 2048"
    streams = f"{nested('cube', *cube)}\n{nested('vector', *vector)}"
    return ascend.parse(
        f"format 1\nprogram p\nchip 910B3\ngroups 2\n{arrays}\n{streams}\nconstants 0:\nend"
    )


def diagnostics(*vector, cube=(), scalars=None):
    """All but the warning that these fragments leave most of `y` unwritten."""
    found = ascend.check(program(*vector, cube=cube), scalars)
    return [x for x in found if x.kind != "unwritten"]


def kinds(*vector, cube=(), scalars=None):
    found = diagnostics(*vector, cube=cube, scalars=scalars)
    return {x.kind if x.severity == "error" else x.severity for x in found}


COPY = [LOAD, flag("MTE2", "MTE3"), STORE]
EXP = "TEXP UB[0 f32 4x8/8], UB[0 f32 4x8/8]"
FILL = "TEXPANDS UB[0 f32 4x8/8], 1.0"
CASES = {
    "a plain copy": (COPY, None),
    "a store that overtakes its load": ([LOAD, STORE], "race"),
    "a flag between the wrong pipes": ([LOAD, flag("MTE2", "V"), STORE], "race"),
    "an order that is only implied": ([LOAD, flag("MTE2", "V"), flag("V", "MTE3"), STORE], None),
    "dependent vector work": ([FILL, EXP], "race"),
    "the same behind a barrier": ([FILL, "pipe_barrier V", EXP], None),
    "a read that overtakes a write to memory": ([*COPY, RELOAD], "race"),
    "the same behind a flag": ([*COPY, flag("MTE3", "MTE2"), RELOAD], None),
    "the next turn's tile on part of the last's": (
        [
            nested(
                "for i from 0 to 2 by 1",
                "TEXPANDS UB[96 i32 1x8/8], 1",
                flag("V", "MTE2"),
                *COPY,
                flag("MTE2", "V"),
                flag("MTE3", "MTE2"),
            )
        ],
        "race",
    ),
    "both vector cores in one place": ([*COPY[:2], STORE.replace("64*lane+", "")], "race"),
    "both groups in one place": ([*COPY[:2], STORE.replace("+128*group", "")], "race"),
    "side by side in the same rows": ([*COPY[:2], STORE.replace("64*lane", "8*lane")], None),
    "one column in common": ([*COPY[:2], STORE.replace("64*lane", "7*lane")], "race"),
    "a tile that nothing wrote": ([STORE], "uninitialised"),
    "a tile that is half written": ([LOAD.replace("4x8", "2x8"), *COPY[1:]], "uninitialised"),
    "a workspace that nothing wrote": ([LOAD.replace("@x", "@workspace")], "uninitialised"),
    "an output that nothing wrote": ([RELOAD], "warning"),
    "a variable that nothing set": ([LOAD.replace("@x[0", "@x[k")], "uninitialised"),
    "a read past the end": ([LOAD.replace("@x[0", "@x[201*group")], "bounds"),
    "the same with no room": ([LOAD.replace("@x[0", "@x[201").replace("16]", "16 rows<=3]")], None),
    "a write to an input": ([*COPY[:2], STORE.replace("@y", "@x")], "illegal"),
    "bfloat16 arithmetic": ([EXP.replace("f32 4x8/8", "bf16 4x16/16")], "illegal"),
    "a path from L0C to UB": (["TMOV UB[0 f32 16x16/16], L0C[0 f32 16x16/16]"], "illegal"),
    "shapes that differ": ([LOAD.replace("4x8/8", "3x8/8")], "illegal"),
    "an odd address": ([LOAD.replace("UB[0", "UB[16")], "alignment"),
    "an odd row": ([LOAD.replace("4x8/8", "4x8/9")], "alignment"),
    "a tile in the reserved bytes": ([LOAD.replace("UB[0", "UB[188320")], "overflow"),
    "a set with no wait": (["set_flag V, MTE3, 0"], "flag"),
    "a wait in only one branch": (
        ["set_flag V, MTE3, 0", nested("if lane", "wait_flag V, MTE3, 0")],
        "flag",
    ),
    "a ninth flag id": ([flag("V", "MTE3", 8)], "flag"),
    "a flag that may be set twice": ([flag("V", "MTE3"), flag("V", "MTE3")], "flag"),
    "flags primed before a loop": (
        [
            "set_flag MTE3, MTE2, 0",
            nested(
                "for i from 0 to 3 by 1", "wait_flag MTE3, MTE2, 0", *COPY, "set_flag MTE3, MTE2, 0"
            ),
            "wait_flag MTE3, MTE2, 0",
        ],
        None,
    ),
    "pipes that wait for each other": (
        [
            "wait_flag V, MTE3, 0",
            "set_flag MTE3, V, 0",
            "wait_flag MTE3, V, 0",
            "set_flag V, MTE3, 0",
        ],
        "deadlock",
    ),
    "a wait for a silent cube": (["wait_core 3"], "deadlock"),
    "a signal that nothing takes": (["signal_core MTE3, 3"], "flag"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_vector_stream(name):
    lines, kind = CASES[name]
    found = kinds(*lines)
    # A read that races with its only write may also come before it.
    assert found - ({"uninitialised", "warning"} if kind == "race" else set()) == {kind} - {None}


HAND_OFF = [*COPY[:2], "TSTORE @workspace[32*lane f32 4x8/8], UB[0 f32 4x8/8]"]
TAKE = "TLOAD L1[0 f32 8x8/16], @workspace[0 f32 8x8/8]"


def test_the_cube_must_wait_for_both_vector_cores_stores():
    assert kinds(*HAND_OFF, "signal_core MTE3, 0", cube=["wait_core 0", TAKE]) == set()
    assert "race" in kinds(*HAND_OFF, "signal_core V, 0", cube=["wait_core 0", TAKE])
    assert "race" in kinds(*HAND_OFF, "signal_core MTE3, 0", cube=[TAKE, "wait_core 0"])
    assert kinds(*HAND_OFF, nested("if lane", "signal_core MTE3, 0"), cube=["wait_core 0"]) == {
        "deadlock"
    }


@pytest.mark.parametrize(("count", "expected"), [(15, set()), (16, {"flag"})])
def test_a_cross_core_flag_holds_fifteen_signals(count, expected):
    loop = f"for i from 0 to {count} by 1"
    assert (
        kinds(nested(loop, "signal_core MTE3, 0"), cube=[nested(loop, "wait_core 0")]) == expected
    )


def test_a_refill_of_l1_must_wait_for_its_last_reader():
    def two_buffers(waits):
        lines = []
        for step in range(4):
            slot = step % 2
            tile = f"L1[{1024 * slot} f32 16x16/16]"
            lines += [f"wait_flag MTE1, MTE2, {slot}"] * (waits and step >= 2)
            lines += ["pipe_barrier MTE2"] * (not waits)
            lines += [f"TLOAD {tile}, @x[0 f32 16x16/16]", flag("MTE2", "MTE1", step)]
            lines += [f"TEXTRACT L0A[{1024 * step} f32 16x16/16], {tile}"]
            lines += [f"set_flag MTE1, MTE2, {slot}"] * (waits and step < 2)
        return diagnostics(cube=lines)

    assert two_buffers(waits=True) == []
    first = two_buffers(waits=False)[0]
    assert first.kind == "race" and "TEXTRACT reads bytes 0 to 1024 on MTE1" in first.message


def test_an_address_from_data_is_unproved_until_its_values_are_given():
    lines = ["row = load @n[0 i32 1x1/1]", LOAD.replace("@x[0", "@x[16*row")]
    [unproved] = diagnostics(*lines)
    assert unproved.severity == "unproved" and "`x` depends on `n`" in unproved.message
    assert kinds(*lines, scalars={"n": [12]}) == set()
    assert kinds(*lines, scalars=[[13]]) == {"bounds"}
    with pytest.raises(ascend.AscendError, match=r"no operand 'm'. Its scalars are: n"):
        kinds(*lines, scalars={"m": [0]})


@pytest.mark.parametrize("heading", ["if k", "for i from 0 to k by 1", "if 0:\nelse"])
def test_a_race_on_a_path_that_data_chooses_is_found_without_the_data(heading):
    assert "race" in kinds("k = load @n[0 i32 1x1/1]", nested(heading, FILL, EXP))


def test_a_kernel_is_told_of_its_own_mistakes_at_its_own_lines():
    def kernel(o_ref, total_ref):
        total_ref[...] += 1
        o_ref[...] = total_ref[...]

    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((16, 8), np.float32),
        grid=(4,),
        out_specs=pl.BlockSpec((8, 8), lambda i: (i // 2, 0)),
        scratch_shapes=[pltpu.VMEM((8, 8), np.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
    )
    found = {x.kind: str(x) for x in ascend.check(ascend.compile(call)[0])}
    line = kernel.__code__.co_firstlineno
    assert found["uninitialised"].startswith(f"test_checker.py:{line + 1}: error: TLOAD reads")
    assert found["race"].startswith(f"test_checker.py:{line + 2}: error: a race on `o`")
    assert found["race"].endswith('Steps of a "parallel" grid axis must not share what they write.')


@pytest.mark.parametrize(
    ("window", "scalars", "expected"),
    [
        ("0 f32 4x8/16 margin=k-3", [[3]], []),
        ("0 f32 4x8/16 margin=k margin=k-3", [[1]], ["error: TLOAD has an index that leaves"]),
        ("0 f32 4x8/16 rows<=k margin=-1", [[0]], []),
        ("0 f32 4x8/16 margin=k", None, ["unproved: whether an index stays in its block of `x`"]),
        ("k f32 4x8/16 margin=k", None, ["unproved: the address in `x`"]),
    ],
)
def test_an_index_must_stay_in_its_block_if_anything_is_moved(window, scalars, expected):
    lines = ["k = load @n[0 i32 1x1/1]", f"TLOAD UB[0 f32 4x8/8], @x[{window}]"]
    found = diagnostics(*lines, scalars=scalars)
    assert [x.kind for x in found] == ["bounds"] * len(expected)
    assert all(text in str(x) for text, x in zip(expected, found, strict=True))


def test_a_sum_that_the_cube_takes_over_still_shows_its_last_index_leaving_the_block():
    def call(steps):
        def kernel(a_ref, b_ref, out_ref):
            def step(i, total):
                return total + a_ref[:, pl.ds(16 * i, 16)] @ b_ref[pl.ds(16 * i, 16), :]

            out_ref[...] = jax.lax.fori_loop(0, steps, step, jax.numpy.zeros(out_ref.shape))

        blocks = [pl.BlockSpec(shape, lambda _: (0, 0)) for shape in ((16, 64), (64, 16))]
        out = jax.ShapeDtypeStruct((16, 16), "f")
        return pl.pallas_call(kernel, out, grid=(1,), in_specs=blocks)

    arrays = jax.ShapeDtypeStruct((16, 128), "f"), jax.ShapeDtypeStruct((128, 16), "f")
    [inside], [outside] = (ascend.compile(call(steps), *arrays) for steps in (4, 5))
    assert outside.vector == ()
    assert ascend.check(inside) == []
    assert {(x.kind, x.severity) for x in ascend.check(outside)} == {("bounds", "error")}


def test_bytes_of_a_result_that_nothing_writes_are_a_warning():
    [warning] = ascend.check(program(*COPY))
    assert (warning.kind, warning.severity) == ("unwritten", "warning")
    assert "512 of the 1024 bytes of `y`, starting at [0, 8]" in warning.message
    assert ascend.check(program(*COPY, STORE.replace("@y[", "@y[8+"))) == []


def test_no_byte_is_called_unwritten_if_an_unknown_store_may_reach_it():
    lines = ["k = load @n[0 i32 1x1/1]", *COPY[:2], STORE.replace("@y[", "@y[k+")]
    assert [x.severity for x in ascend.check(program(*lines))] == ["unproved"]


def test_atomic_additions_race_with_stores_but_not_with_each_other():
    def errors(*lines):
        return {x.kind for x in diagnostics(*COPY[:2], *lines) if x.severity == "error"}

    add = "TSTORE_ADD @y[0 f32 4x8/16], UB[0 f32 4x8/8]"
    assert errors(add, add) == set()
    assert errors(STORE, "pipe_barrier MTE3", add) == {"race"}  # with another core's store
    [read] = diagnostics(*COPY[:2], add)
    assert (read.kind, read.severity) == ("uninitialised", "warning")


@pytest.mark.parametrize(
    "window",
    [
        "2305843009213693951+lane f32 2x8/8",
        f"{2**63 - 1} f32 2x8/8",
        f"{2**62} f32 2x8/8",
        f"{2**62}*lane f32 2x8/8",
        f"-{2**70}*lane f32 2x8/8",
        f"0 f32 2x8/{2**29} rows<={2**64}",
    ],
)
def test_an_address_that_overflows_64_bits_is_out_of_bounds(window):
    far = program(f"TLOAD UB[0 f32 2x8/8], @x[{window}]")
    assert [x.kind for x in ascend.check(far)] == ["bounds"]
    with pytest.raises(ascend.AscendError, match=r"TLOAD reaches .* of `x`, which has 1024"):
        ascend.run(far, np.zeros(1, np.int32), np.zeros((16, 16), np.float32))


def test_a_variable_wraps_to_32_bits_for_the_checker_as_for_the_emulator():
    wrapped = program(f"k = copy {2**31}", LOAD.replace("@x[0", f"@x[k-{2**31}"))
    assert [x.kind for x in ascend.check(wrapped)] == ["bounds"]
    with pytest.raises(ascend.AscendError, match="TLOAD reaches bytes -17179869184"):
        ascend.run(wrapped, np.zeros(1, np.int32), np.zeros((16, 16), np.float32))
