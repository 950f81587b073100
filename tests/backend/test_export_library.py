"""An Executable as a library: its interface, its collectives and its host code."""

import os
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

import ascend_xla_backend as ascend
from ascend_xla_backend.exporter.library import write_library
from ascend_xla_backend.exporter.steps import _in_rounds
from tests.backend.support import normal
from tests.backend.test_export import make, needs_headers

STRICT = "CXXFLAGS=-Wall -Wextra -Werror"


def on_four_ranks(function, *arguments):
    split = PartitionSpec(("a", "b"))
    mesh = AbstractMesh((2, 2), ("a", "b"))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    return ascend.jit(mapped, donate_argnums=0).compile(*arguments)


def every_step(x, choice):
    """Each kind of collective, a loop and a branch. It also returns a constant and an argument."""
    summed = lax.psum(x.astype(jnp.bfloat16), "a") + lax.axis_index("b")
    gathered = lax.all_gather(summed.astype(jnp.float32), "b", tiled=True)
    scattered = lax.psum_scatter(gathered, ("b", "a"), tiled=True)
    exchanged = lax.all_to_all(x, "a", 0, 0, tiled=True)
    passed = lax.ppermute(x, ("a", "b"), [(0, 1), (1, 2), (3, 3)])
    grow = lambda state: (state[0] + 1, lax.pmax(state[1] * 1.5, "a"))  # noqa: E731
    _, looped = lax.while_loop(lambda state: state[0] < 3, grow, (0, x))
    chosen = lax.switch(choice[0], [jnp.negative, lambda y: lax.pmin(y, "b")], x)
    return scattered, exchanged, passed, looped, chosen, np.arange(4.0), choice


def export_every_step(folder):
    executable = on_four_ranks(every_step, normal(16, 32), np.ones(4, np.int32))
    return ascend.export(executable, folder, [None, np.ones(1, np.int32)])


def test_equal_kernels_are_emitted_once_across_functions(tmp_path):
    def twice(x, weights):
        for _ in range(2):
            x = lax.optimization_barrier(jnp.tanh(x @ weights))
        return x

    first, second = (ascend.jit(twice).compile(normal(512, 256), normal(256, 256)) for _ in "12")
    write_library(tmp_path, "both", {"first": first, "second": ascend.parse(str(second))})
    assert len(list((tmp_path / "kernels").iterdir())) == 1
    assert (tmp_path / "functions.h").read_text().count("run.launch(") == 4


def test_a_scopes_name_stays_a_comment(tmp_path):
    def scoped(x):
        with jax.named_scope('a\\\n#error "x"'):
            return x + 1

    ascend.export(ascend.jit(scoped).compile(normal(8)), tmp_path / "out")
    text = (tmp_path / "out" / "functions.h").read_text()
    assert "// a%5C%0A%23error" in text and "#error" not in text


def test_what_cannot_be_exported_is_refused_and_leaves_nothing(tmp_path):
    unsigned = on_four_ranks(lambda x: lax.pmax(x, "a"), np.ones(32, np.uint32))
    large = ascend.jit(lambda x: x[:8] + 1).compile(jax.ShapeDtypeStruct((5 * 2**28,), "f"))
    for program, inputs, complaint in (
        (unsigned, None, "HCCL cannot take the max of unsigned"),
        (unsigned, [np.ones(32, np.uint32)], r"must be uint32\[8\].*one rank's part"),
        (unsigned, [], "takes 1 arrays, not 0"),
        (large, None, "would take 5.0 GiB"),
        (jnp.exp, None, "takes a Program or an Executable"),
    ):
        with pytest.raises(ascend.AscendError, match=complaint):
            ascend.export(program, tmp_path / "out", inputs)
    assert list(tmp_path.iterdir()) == []


@given(st.permutations(range(9)))
def test_a_permutations_transfers_take_at_most_three_rounds(receivers):
    ordered = _in_rounds(list(enumerate(receivers)))
    free_after = dict.fromkeys(range(9), 0)
    for pair in ordered:
        free_after |= dict.fromkeys(pair, 1 + max(map(free_after.get, pair)))
    assert sorted(ordered) == list(enumerate(receivers)) and max(free_after.values()) <= 3


@needs_headers
@pytest.mark.slow
def test_every_kind_of_step_passes_all_three_checks_with_warnings_as_errors(tmp_path):
    folder = export_every_step(tmp_path / "out")
    result = make(folder, "simulate", "legality", "passes", STRICT)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert result.stdout.count("on rank 3: error") == 7

    steps = folder / "functions.h"
    steps.write_text(steps.read_text().replace("HCCL_REDUCE_MIN", "HCCL_REDUCE_MAX"))
    os.utime(steps, (0, 0))  # so that no kernel is compiled again
    (folder / "simulate.out").unlink()
    assert "FAIL" in make(folder, "simulate").stdout


@pytest.mark.skipif("ACL_INCLUDE" not in os.environ, reason="needs ACL's headers in ACL_INCLUDE")
@pytest.mark.slow
def test_the_interface_is_plain_c_and_the_older_flag_call_compiles(tmp_path):
    folder = export_every_step(tmp_path / "out")
    strictly = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    cann = ["-isystem", os.environ["ACL_INCLUDE"], "-DWITH_COLLECTIVES", "-DWITH_C2C_ADDRESS"]
    for command in (
        ["gcc", "-xc", "-std=c99", "-pedantic", *strictly, "ascend_library.h"],
        ["g++", "-std=gnu++17", *strictly, *cann, "library.cpp"],
    ):
        subprocess.run(command, cwd=folder, check=True)
