"""The Executable: its text, the hazards that the checker finds in it, and its cache on disk."""

import gzip
import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import ascend_xla_backend as ascend
from ascend_xla_backend.graph.whole import cache as disk
from ascend_xla_backend.graph.whole import compiler, kernels
from ascend_xla_backend.graph.whole.bufferise import renamed
from ascend_xla_backend.runtime.emulator.execution import LoadedExecutable
from tests.backend.conftest import run  # noqa: F401
from tests.support import DATA
from tests.whole.test_jit import agrees, double, double_in_place, normal

X = normal(8, 8)


def everything(x, n):
    """Holds each kind of step and of buffer."""

    def on_rank(x, n):
        with jax.named_scope("a #scope, 100% text"):
            total = lax.psum(double(x * np.arange(8.0, dtype=np.float32)), "r")
        y = lax.fori_loop(0, n, lambda _, y: lax.pmax(y + total, "r"), total + 1)
        return lax.cond(lax.axis_index("r") == 0, double, jnp.negative, y)

    mesh = Mesh(jax.devices()[:2], ("r",))
    specs = {"in_specs": (P("r"), P()), "out_specs": P("r")}
    return jax.shard_map(on_rank, mesh=mesh, check_vma=False, **specs)(x, n)


@cache
def compiled():
    return ascend.jit(everything).compile(X, 3)


def outputs(executable):
    """Runs an Executable of `everything` on both ranks, in shuffled order."""
    arguments = {rank: [X[4 * rank :][:4].copy(), np.array(3, np.int32)] for rank in range(2)}
    results = LoadedExecutable(executable).run(arguments, shuffle=0)
    return np.concatenate([results[rank][0] for rank in range(2)]).view(np.float32).reshape(8, 8)


def errors(executable):
    return [x for x in ascend.check(executable) if x.severity == "error"]


@pytest.mark.parametrize("origin", ["today", "format 1", "as an editor saves it"])
def test_text_reads_back_as_an_executable_that_runs(origin):
    text = (
        (DATA / "executable.format1.txt").read_text() if origin == "format 1" else str(compiled())
    )
    if origin == "as an editor saves it":
        text = "\ufeff" + text.replace("\n", " \r\n\r\n")
    executable = ascend.parse(text)
    assert any(x.scope.startswith("a #scope, 100% text") for x in executable.launches)
    assert ascend.check(executable) == []
    np.testing.assert_allclose(outputs(executable), jax.jit(everything)(X, 3), rtol=1e-5)


@settings(max_examples=60)
@given(st.data())
def test_damaged_text_is_refused_or_checked_and_never_crashes(data):
    text = str(compiled())
    start = text.index("\nargument ")
    words = re.split(r"(\W)", text[start:])
    words[data.draw(st.integers(0, len(words) - 1))] = data.draw(
        st.sampled_from([*words, "9" * 12])
    )
    try:
        executable = ascend.parse(text[:start] + "".join(words))
    except ascend.AscendError as error:
        assert error.source.line > 1
    else:
        assert all(x.message for x in ascend.check(executable))


def test_the_checker_finds_every_overlap_of_two_temporaries_that_changes_the_result():
    executable = compiled()
    expected = outputs(executable)
    temporaries = [x for x in executable.buffers if x.role == "temporary" and x.dtype == "f32"]
    harmful = 0
    for moved in temporaries:
        for offset in {x.offset for x in temporaries} - {moved.offset}:
            steps = renamed(executable.steps, {moved: replace(moved, offset=offset)})
            mutant = replace(executable, steps=steps)
            if not np.array_equal(outputs(mutant), expected):
                harmful += 1
                assert {x.kind for x in errors(mutant)} == {"race"}
    assert harmful >= 3


@pytest.mark.parametrize(
    ("pattern", "replacement", "kind"),
    [
        (r"\n  all_reduce .*", "", "uninitialised"),
        (r"(  case 1:\n)    launch .*\n", r"\1", "unwritten"),
        (r"among \[0,1\]", "among [0]", "deadlock"),
        (r"(all_reduce f32 %\w+ -> )%\w+", r"\1%a0", "illegal"),
        (r"(temporary %\w+ f32)\[[\d,]+\]", r"\1[3]", "bounds"),
        (r" at 512", " at 516", "alignment"),
    ],
)
def test_the_checker_finds_a_fault_between_steps(pattern, replacement, kind):
    text, count = re.subn(pattern, replacement, str(compiled()), count=1)
    assert count == 1
    assert kind in {x.kind for x in errors(ascend.parse(text))}


def test_given_its_arguments_the_checker_follows_an_index_that_an_earlier_launch_computes():
    def kernel(index_ref, table_ref, y_ref):
        y_ref[...] = table_ref[pl.ds(index_ref[0], 1)]

    pick = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 8), jnp.float32))
    executable = ascend.jit(lambda i, table: pick(2 * i, table)).compile(np.int32([0]), X)
    assert {x.severity for x in ascend.check(executable)} == {"unproved"}
    assert ascend.check(executable, [np.int32([3]), None]) == []
    assert [x.kind for x in ascend.check(executable, [np.int32([4]), None])] == ["bounds"]

    def on_rank(table):
        return pick(3 * lax.axis_index("r")[None], table)

    specs = {"in_specs": P(), "out_specs": P("r"), "check_vma": False}
    function = jax.shard_map(on_rank, mesh=Mesh(jax.devices()[:4], ("r",)), **specs)
    assert [x.kind for x in ascend.check(ascend.jit(function).compile(X), [None])] == ["bounds"]


STEPS = {
    "double": lambda a, b: (double(a), b),
    "in place": lambda a, b: (double_in_place(a), b),
    "in place, and kept": lambda a, b: (double_in_place(a), a),
    "swap": lambda a, b: (b, a),
    "same": lambda a, b: (a, a),
    "subtract": lambda a, b: (a - b, b),
}
PROGRAMS = st.recursive(
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3),
    lambda inner: st.lists(
        st.one_of(st.sampled_from(list(STEPS)), st.tuples(inner), st.tuples(inner, inner)),
        min_size=1,
        max_size=3,
    ),
    max_leaves=4,
)


def interpret(program, n, pair):
    """A tuple of one program is a loop, and of two a branch."""
    for step in program:
        if isinstance(step, str):
            pair = STEPS[step](*pair)
        elif len(step) == 1:
            pair = lax.fori_loop(0, n, lambda i, x, step=step: interpret(step[0], i + 1, x), pair)
        else:
            pair = lax.switch(n & 1, [lambda x, y=y, n=n: interpret(y, n, x) for y in step], pair)
    return pair


@settings(max_examples=25)
@given(PROGRAMS, st.sampled_from([(), (0,), (0, 1)]))
def test_any_mix_of_loops_branches_and_updates_in_place_gives_xlas_result(program, donated):
    def function(a, b, n):
        return interpret(program, n, (a, b))

    agrees(function, X, normal(8, 8, seed=1), 2, donate_argnums=donated)


def scaled(factor, block=0):
    """Functions that differ in a constant, or in an index map, which no printed jaxpr shows."""
    spec = pl.BlockSpec((4, 8), lambda: (block, 0))
    like = jax.ShapeDtypeStruct((4, 8), jnp.float32)

    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...]

    return lambda x: pl.pallas_call(kernel, like, in_specs=[spec])(x) * np.full(8, factor, "f4")


def test_the_disk_cache_serves_only_the_same_function_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_path", lambda key, path=disk._path: tmp_path / path(key).name)
    for factor, block in (2, 0), (3, 0), (2, 1):
        found = ascend.jit(scaled(factor, block))(X)
        np.testing.assert_array_equal(found, factor * X[4 * block :][:4])
    assert ascend.jit(scaled(2), target="910B4").compile(X).chip.name == "910B4"

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "Bufferiser", None)  # which any compilation would call
        np.testing.assert_array_equal(ascend.jit(scaled(3))(X), 3 * X[:4])

    for number, path in enumerate(tmp_path.rglob("*.gz")):
        path.write_bytes(path.read_bytes()[:-9] if number % 2 else gzip.compress(b"format 1\n"))
    monkeypatch.setattr(kernels, "_PROGRAMS", kernels._Recent())
    np.testing.assert_array_equal(ascend.jit(scaled(3))(X), 3 * X[:4])


SOURCE = """
import jax.numpy as jnp
from jax import lax
import ascend_xla_backend as ascend

whole = ascend.jit(lambda x, i: jnp.exp(x)[i].sum())

def gapped(x):
    return lax.lgamma(lax.lgamma(x))
"""


def test_the_commands_take_a_jitted_function_or_its_text(run):  # noqa: F811
    Path("f.py").write_text(SOURCE)
    arrays = "f32[8,64] i32[2]=1,5"
    Path("e.txt").write_text(run(f"inspect f.py:whole {arrays}").out)
    assert re.search(r"^launch fused_\w+\(%a", run("inspect e.txt --steps").out)
    assert "arena: " in run("inspect e.txt --buffers").out
    assert run(f"check e.txt {arrays}").out == "lambda is safe on the 910B3.\n"
    assert "compiles whole" in run(f"coverage f.py:whole {arrays}").out

    result = run("coverage f.py:gapped f32[8] --json")
    [gap] = json.loads(result.out)["gaps"]
    assert (result.error, gap["primitive"], gap["count"], gap["line"]) == (1, "lgamma", 2, 9)
