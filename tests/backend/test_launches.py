"""A launch counts as often as the loops and branches around it make it happen."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascend_xla_backend as ascend
from ascend_xla_backend.calls import tally, trace_launches
from ascend_xla_backend.kernel.compiler import compile_call
from tests.backend.test_timing import counting
from tests.backend.test_tuning import exponential

X = np.full((8, 128), -1, "f")


def step(x):
    return exponential(-x, 8)


def counted(n, x):
    return counting(jnp.reshape(n, 1), x)


def while_small(x):
    return lax.while_loop(lambda x: x[0, 0] < 2, lambda x: x + step(0 * x), x)


def in_pieces(x, pieces=1):
    return lax.map(lambda y: exponential(y, 8), x.reshape(pieces, -1, 128)).reshape(x.shape)


FUNCTIONS = {
    "map": lambda x: lax.map(step, jnp.stack([x] * 3)),
    "empty": lambda x: lax.map(step, x[None][:0]),
    "nested": lambda x: lax.fori_loop(0, 2, lambda _, x: in_pieces(jnp.tile(x, (3, 1)), 3)[:8], x),
    "cond": lambda x: lax.cond(jnp.int32(3) > 2, step, lambda x: step(step(x)), x),
    "while": lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, x)),
    "cond in a loop": lambda x: lax.fori_loop(0, 5, lambda n, x: lax.cond(n % 2, step, abs, x), x),
    "steered": lambda x: lax.scan(
        lambda x, n: (counted(n, x), None), x, np.array([9, 2, 2], "i"), reverse=True
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tracing_finds_the_launches_that_a_run_makes(name):
    run = [] if name == "empty" else ascend.record(FUNCTIONS[name], jnp.asarray(X))
    traced = trace_launches(FUNCTIONS[name], [X], {}, None)
    times = [ascend.profile(compile_call(*call)).time_us for call in traced]
    assert times == [ascend.profile(x.program, x.operands).time_us for x in run]


def test_compile_still_gives_a_program_for_each_pallas_call():
    assert [len(ascend.compile(FUNCTIONS[x], X)) for x in ("map", "cond", "while")] == [1, 3, 1]


def test_a_long_loop_is_multiplied_and_an_endless_one_refused(monkeypatch):
    monkeypatch.setattr("ascend_xla_backend.calls.MAX_ITERATIONS", 20)
    calls = trace_launches(lambda x: lax.fori_loop(0, 5000, lambda _, x: step(x), x), [X], {}, None)
    assert [count for _, count in tally(calls)] == [5000]
    with pytest.raises(ascend.AscendError, match="20 turns"):
        trace_launches(lambda x: lax.while_loop(lambda _: True, step, x), [X], {}, None)


def test_the_tuner_charges_each_turn_and_refuses_what_it_cannot_count():
    x = jax.ShapeDtypeStruct((512, 128), "f")
    tuning = ascend.tune(in_pieces, x, space={"pieces": [64, 1]}, reference=jnp.exp)
    one = ascend.profile(*ascend.compile(exponential, X, rows=8)).time_us
    assert tuning.schedule == {"pieces": 1} and tuning.trials[1].time_us == pytest.approx(64 * one)
    with pytest.raises(ascend.AscendError, match="`while_loop` around a pallas_call depends on"):
        ascend.tune(while_small, X, space=[{}], reference=jnp.exp)


def test_the_profile_command_counts_turns_and_runs_a_loop_that_data_steers(run):
    command = f"profile {__name__}:in_pieces f32[32,128] --set pieces=4"
    [data], text = json.loads(run(f"{command} --json").out), run(command).out
    assert data["launches"] == 4 and f"4 launches: {4 * data['time_us']:.1f} us" in text
    assert "3 launches" in run(f"profile {__name__}:while_small f32[8,128]=-1").out
