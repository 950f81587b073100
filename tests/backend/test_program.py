"""The Program is what runs: changing it changes the numbers, and an illegal one is refused."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.checker.legality import check_legality
from ascend_xla_backend.emulator.launch import launch
from ascend_xla_backend.ir.control import map_segments, walk
from ascend_xla_backend.program.program import Instruction, Tile
from tests.backend.support import as_kernel, normal

A, B = normal(64, 128) / 8, normal(128, 48, seed=1) / 8
EXPECTED = np.exp(2 * (A + 1) @ B)


@pytest.fixture(scope="module")
def program():
    return ascend.compile(as_kernel(lambda a, b: jnp.exp(2 * ((a + 1) @ b))), A, B)[0]


def edited(program, change):
    """`change` returns what replaces an instruction: another, or None."""

    def edit(segment):
        items = (change(x) if isinstance(x, Instruction) else x for x in segment)
        return tuple(item for item in items if item)

    return replace(
        program, cube=map_segments(program.cube, edit), vector=map_segments(program.vector, edit)
    )


def is_right(program, **options):
    return np.allclose(launch(program, [A, B], **options)[0], EXPECTED, rtol=1e-5)


def test_a_matmul_passes_through_global_memory_and_the_cubes_buffers(program):
    def path(stream):
        moves = (x for x in walk(stream) if getattr(x, "name", "").startswith("T"))
        return [(x.name, getattr(x.operands[0], "buffer", "GM")) for x in moves]

    assert set(path(program.cube)) == {
        ("TLOAD", "L1"), ("TEXTRACT", "L0A"), ("TEXTRACT", "L0B"),
        ("TMATMUL", "L0C"), ("TMATMUL_ACC", "L0C"), ("TSTORE", "GM"),
    }  # fmt: skip
    assert [name for name, _ in path(program.vector)] == [
        "TLOAD", "TADDS", "TSTORE", "TLOAD", "TMULS", "TEXP", "TSTORE",
    ]  # fmt: skip
    assert "TEXP UB[0 f32 64x48/48]" in str(program)


def test_the_emulator_runs_the_instructions_that_it_is_given(program):
    assert is_right(program)
    changed = edited(program, lambda x: replace(x, name="TABS") if x.name == "TEXP" else x)
    np.testing.assert_allclose(launch(changed, [A, B])[0], abs(2 * (A + 1) @ B), atol=1e-5)


@pytest.mark.parametrize(
    "pipes", [("MTE2", "V"), ("V", "MTE3"), ("MTE2", "MTE1"), ("MTE1", "M"), ("M", "FIX"), ("V",)]
)
def test_without_a_flag_or_barrier_a_random_pipe_order_gives_wrong_numbers(program, pipes):
    broken = edited(
        program,
        lambda x: (
            None
            if x.operands[: len(pipes)] == pipes and len(x.operands) == 2 * len(pipes) - 1
            else x
        ),
    )
    assert all(is_right(program, shuffle=seed) for seed in range(8))
    assert not all(is_right(broken, shuffle=seed) for seed in range(8))


def test_a_core_that_never_signals_is_reported_as_a_deadlock(program):
    broken = edited(program, lambda x: None if x.operands == ("FIX", 1) else x)
    with pytest.raises(Exception, match="wait_core never finishes"):
        is_right(broken)


def with_tiles(**changes):
    def change(x):
        operands = (replace(o, **changes) if isinstance(o, Tile) else o for o in x.operands)
        return replace(x, operands=tuple(operands)) if x.name == "TEXP" else x

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_tiles(dtype="bf16"), "TEXP does not take bf16"),
        (with_tiles(buffer="L0C"), "no form on the vector core with operands in L0C"),
        (with_tiles(address=4), "tiles start on 32 bytes"),
        (with_tiles(address=180 * 1024), "the 910B3 has 188416 free"),
        (lambda x: None if x.name == "set_flag" else x, "is not paired"),
        (lambda x: replace(x, operands=(11,)) if x.name == "wait_core" else x, "from 0 to 10"),
    ],
)
def test_an_illegal_program_is_refused(program, change, message):
    with pytest.raises(ascend.AscendError, match=message):
        check_legality(edited(program, change))
