"""The Program is what runs: changing it changes the numbers."""

import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.program.control import map_basic_blocks, walk
from ascend_xla_backend.program.program import Instruction
from ascend_xla_backend.runtime.emulator.launch import launch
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
        program,
        cube=map_basic_blocks(program.cube, edit),
        vector=map_basic_blocks(program.vector, edit),
    )


def is_right(program, **options):
    return np.allclose(launch(program, [A, B], **options)[0], EXPECTED, rtol=1e-5)


def test_a_matmul_passes_through_global_memory_and_the_cubes_buffers(program):
    def path(stream):
        moves = (x for x in walk(stream) if getattr(x, "name", "").startswith("T"))
        return [(x.name, getattr(x.operands[0], "buffer", "GM")) for x in moves]

    assert set(path(program.cube)) == {
        ("TLOAD", "L1"), ("TEXTRACT", "L0A"), ("TEXTRACT", "L0B"),
        ("TMATMUL", "L0C"), ("TSTORE", "GM"),
    }  # fmt: skip
    assert [name for name, _ in path(program.vector)] == [
        "TLOAD", "TADDS", "TSTORE", "TLOAD", "TMULS", "TEXP", "TSTORE",
    ]  # fmt: skip
    assert re.search(r"TEXP UB\[\d+ f32 64x48/48\]", str(program))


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
    with pytest.raises(ascend.AscendError, match="wait_core never finishes"):
        ascend.run(broken, A, B)


def test_an_illegal_program_or_a_wrong_array_is_not_run(program):
    with pytest.raises(ascend.AscendError, match="TEXP does not take bf16"):
        ascend.run(ascend.parse(re.sub(r"(TEXP UB\[\d+) f32", r"\1 bf16", str(program))), A, B)
    with pytest.raises(ascend.AscendError, match=r"must be float32\[128, 48\], not float32\[64"):
        ascend.run(program, A, A)
