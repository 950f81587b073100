"""An Executable's profile: what L2 carries, the values that control launches, and short cuts."""

import json
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import ascend_xla_backend as ascend
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.steps import Buffer, Collective, Launch
from ascend_xla_backend.runtime.emulator.unrolling import Iterations, runs_in, unroll
from ascend_xla_backend.timing import stream
from ascend_xla_backend.timing.executable_report import executable_data
from ascend_xla_backend.timing.overlap import overlapped_us

ROWS, COLUMNS = 8, 1024
SHAPE = 8192, COLUMNS  # 32 MiB, a sixth of L2
BYTES = 4 * SHAPE[0] * SHAPE[1]
X = jax.ShapeDtypeStruct(SHAPE, jnp.float32)


def absolute(x, count=None):
    """Takes the first `count` blocks, or all."""

    def kernel(*refs):
        refs[-1][...] = jnp.abs(refs[-2][...])

    block = pl.BlockSpec((ROWS, COLUMNS), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // ROWS if count is None else count,),
        in_specs=[block],
        out_specs=block,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name="absolute",
    )(x)


@pytest.fixture(scope="module")
def program():
    return ascend.compile(absolute, X)[0]


def argument():
    return Buffer("x", "argument", "f32", SHAPE)


def temporary(place):
    return Buffer("t", "temporary", "f32", SHAPE, offset=place * BYTES)


def by_hand(program, *steps, **options):
    """Profiles steps, of which a launch is given as its operand, its result and perhaps a scope."""
    steps = [
        x if isinstance(x, Collective) else Launch(program, x[:1], x[1:2], *x[2:]) for x in steps
    ]
    executable = Executable("by_hand", program.chip, 2, (), (), tuple(steps))
    return ascend.profile(executable, **options)


def moved(timed):
    """The bytes that a launch read from HBM and wrote to it, in units of one array."""
    outcome = timed.simulated.outcome
    return outcome.arrays["fetched"].sum() / BYTES, outcome.written_back / BYTES


def test_a_first_launch_takes_what_it_does_alone(program):
    result = Buffer("y", "result", "f32", SHAPE)
    assert by_hand(program, (argument(), result)).time_us == ascend.profile(program).time_us


def test_a_launch_finds_in_l2_what_the_last_one_wrote(program):
    first, second = temporary(0), temporary(1)
    result = Buffer("y", "result", "f32", SHAPE)
    steps = by_hand(program, (argument(), first), (first, second), (second, result)).steps
    assert list(map(moved, steps)) == [(1, 0), (0, 0), (0, 1)]
    assert steps[1].time_us < 0.6 * ascend.profile(program).time_us


def test_a_temporary_is_written_back_when_it_is_evicted_even_if_it_is_dead(program):
    fresh = by_hand(program, *((argument(), temporary(n)) for n in range(12))).steps
    assert moved(fresh[0]) == (1, 0) and moved(fresh[-1]) == pytest.approx((1, 1), abs=0.05)
    reused = by_hand(program, *((argument(), temporary(0)) for _ in range(12))).steps
    assert sum(moved(x)[1] for x in reused) < 0.5 * sum(moved(x)[1] for x in fresh)


def test_a_collectives_result_is_not_in_l2_and_its_time_is_kept_apart(program):
    sent, received = temporary(0), temporary(0)
    collective = Collective("all_reduce", "f32", ((0, 1),), sent, received)
    steps = (argument(), sent), collective, (received, temporary(1))
    silent, timed = (by_hand(program, *steps, collective_us=x) for x in (None, lambda _: 7))
    assert moved(timed.steps[2]) == (1, 0)
    assert (timed.time_us, timed.communication_us, timed.collectives) == (silent.time_us, 7, 1)


def test_a_collective_overlaps_only_work_that_does_not_need_it(program):
    total = temporary(0)
    collective = Collective("all_reduce", "f32", ((0, 1),), argument(), total)
    dependent, free = (Launch(program, (x,), (temporary(1),)) for x in (total, argument()))
    for free_us, expected in ((4, 13), (12, 15)):
        times = (collective, 10), (dependent, 3), (free, free_us)
        assert overlapped_us([stream.TimedStep(*x) for x in times]) == expected


@pytest.fixture(scope="module")
def layers(program):
    buffers = [argument(), *(temporary(n % 2) for n in range(12))]
    scopes = [f"layer_{n}/{name}" for n in range(6) for name in ("mixer", "mlp/up")]
    return [(*pair, scope) for pair, scope in zip(pairwise(buffers), scopes, strict=True)]


def test_equal_layers_are_simulated_twice_and_then_repeated(program, layers):
    quick, exact = (by_hand(program, *layers, exact=x) for x in (False, True))
    assert [x.is_repeated for x in quick.steps] == [False] * 4 + [True] * 8
    assert quick.time_us == pytest.approx(exact.time_us, rel=0.01)
    assert "8 launches repeat" in str(quick) and not exact.assumptions


def test_layers_scopes_and_kernels_each_add_up(program, layers):
    profile = by_hand(program, *layers)
    data = json.loads(json.dumps(executable_data(profile)))
    assert [x["name"] for x in data["by_layer"]] == [f"layer_{n}" for n in range(6)]
    scopes = {x["name"]: x["launches"] for x in data["by_scope"]}
    assert scopes == {"layer_*": 12, "layer_*/mixer": 6, "layer_*/mlp": 6, "layer_*/mlp/up": 6}
    for parts in (data["by_layer"], data["by_kernel"]):
        assert sum(x["time_us"] for x in parts) == pytest.approx(profile.time_us)
        assert all(0 < x["roofline_us"] < x["time_us"] for x in parts)
    assert profile.hbm_roofline_us == pytest.approx(BYTES / program.chip.speeds.hbm_gb_per_s / 1e3)


def test_a_trace_puts_each_launch_inside_its_scopes(program, layers, tmp_path):
    profile = by_hand(program, *layers)
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [(x["name"], x["ts"], x["ts"] + x["dur"]) for x in events if x["ph"] == "X"]
    _, start, end = slices[-1]
    around = [name for name, a, b in slices if a <= start and end <= b + 1e-6]
    assert around == ["layer_5", "mlp", "up", "absolute"]
    assert end == pytest.approx(profile.time_us, abs=1e-3)


def test_a_long_launch_is_extrapolated_closely(monkeypatch):
    executable = ascend.jit(absolute).compile(jax.ShapeDtypeStruct((2**18, COLUMNS), jnp.float32))
    exact = ascend.profile(executable)
    events = exact.steps[0].simulated.outcome.events
    monkeypatch.setattr(stream, "REGULAR_SAMPLE_EVENTS", events // 10)
    sampled = ascend.profile(executable)
    assert "extrapolated" in str(sampled)
    assert sampled.time_us == pytest.approx(exact.time_us, rel=0.05)
    assert sampled.roofline_us == pytest.approx(exact.roofline_us, rel=0.1)


def test_a_launch_is_controlled_by_what_earlier_ones_compute():
    lengths = np.array([100, 400], np.int32)
    executable = ascend.jit(lambda x, n: absolute(x, n.sum())).compile(X, lengths)
    for arguments in ((X, lengths), [None, lengths]):
        profile = ascend.profile(executable, arguments)
        assert moved(profile.steps[-1])[0] == 500 * ROWS / SHAPE[0] and not profile.assumptions
    guessed = ascend.profile(executable)
    assert 0 < guessed.time_us < profile.time_us and "not known" in guessed.assumptions[0]
    with pytest.raises(ascend.AscendError, match=r"is i32\[2\], not i32\[3\]"):
        ascend.profile(executable, [None, np.zeros(3, np.int32)])
    with pytest.raises(ascend.AscendError, match="takes 2 arrays, not 1"):
        ascend.profile(executable, [lengths])


def test_loops_and_branches_are_followed():
    def function(x, count):
        x = lax.fori_loop(0, count, lambda _, x: absolute(x), x)
        return lax.cond(count > 3, absolute, jnp.exp, x)

    x = jax.ShapeDtypeStruct((ROWS, COLUMNS), jnp.float32)
    executable = ascend.jit(function).compile(x, np.int32(0))

    def runs(count):
        profile = ascend.profile(executable, [None, count])
        return sum(x.name.count("absolute") for x in profile.steps), profile

    assert [runs(count)[0] for count in (0, 3, 40, None)] == [0, 3, 41, 2]
    exact = ascend.profile(executable, [None, 40], exact=True)
    assert runs(40)[1].time_us == pytest.approx(exact.time_us, rel=0.01)


def test_equal_loops_are_timed_once_whichever_launch_wrote_their_counters():
    def function(x):
        for layer in range(4):
            with jax.named_scope(f"layer_{layer}"):
                x = lax.fori_loop(0, 3, lambda n, x: absolute(x, n + 1), x)
        return x

    executable = ascend.jit(function).compile(jax.ShapeDtypeStruct((ROWS, COLUMNS), jnp.float32))
    loops = [x for x in unroll(executable).items if isinstance(x, Iterations)]
    controls = [[[*run.controls.values()] for run in runs_in([loop])] for loop in loops]
    assert len(loops) == 4
    assert any(controls[0])
    assert all(x == controls[0] for x in controls)


def test_each_rank_draws_its_own_choices_and_all_see_the_same_ones():
    def on_rank(x, logits):
        chosen = lax.all_gather(logits.argmax(-1), "ranks", tiled=True)
        return absolute(x, (chosen // 16 == lax.axis_index("ranks")).sum())

    mesh = AbstractMesh((4,), ("ranks",))
    function = jax.shard_map(on_rank, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    executable = ascend.jit(function).compile(X, jax.ShapeDtypeStruct((25, 64), jnp.float32))
    *_, last = runs_in(unroll(executable).items)
    counts = [next(iter(last.scalars(rank).values())).item() for rank in range(4)]
    assert sum(counts) == 100 and min(counts) > 10 and any(x % 4 for x in counts)
    assert "drawn at random" in str(ascend.profile(executable))


def test_the_command_profiles_a_jitted_function_and_its_text(run):
    Path("f.py").write_text(
        "import jax, ascend_xla_backend as ascend\n"
        "f = ascend.jit(lambda x, n: jax.lax.fori_loop(0, n[0], lambda _, x: x * x, x))\n"
    )
    counts = []
    for n in (2, 5):
        data = json.loads(run(f"profile f.py:f f32[8,64] i32[1]={n} --json --chip 910B1").out)
        counts.append(data["launches"])
    assert counts[0] < counts[1] and data["chip"] == "910B1"

    Path("f.txt").write_text(str(ascend.jit(absolute).compile(X)))
    assert "absolute on the 910B3" in run("profile f.txt --trace t.json").out
    assert json.loads(Path("t.json").read_text())["traceEvents"]
    assert "Use --trace" in run("profile f.txt --picture p.png").error
