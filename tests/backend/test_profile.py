"""What a profile tells its reader."""

import json
from collections import defaultdict
from functools import reduce
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from ascend_xla_backend.timing import engine, profile


def profile_of(function, shape, rows, dtype="f"):
    def kernel(x_ref, y_ref):
        y_ref[...] = function(x_ref[...]).astype(dtype)

    x, block = jax.ShapeDtypeStruct(shape, dtype), pl.BlockSpec((rows, shape[1]), lambda i: (i, 0))
    call = pl.pallas_call(kernel, x, grid=(shape[0] // rows,), in_specs=[block], out_specs=block)
    return ascend.profile(*ascend.compile(call, x))


def costly(x):
    for _ in range(12):
        x = jnp.exp(x)
    return x


@pytest.mark.parametrize(
    ("function", "shape", "rows", "words"),
    [
        (jnp.abs, (8, 128), 8, "The launch takes"),
        (jnp.abs, (20480, 1024), 8, "limited by HBM's bandwidth"),
        (lambda x: costly(costly(x)), (20480, 256), 32, "limited by vector arithmetic"),
        (costly, (20480, 64), 1, "start-up of short instructions"),
        (costly, (512, 256), 256, "work for only 1 of the 20 core groups"),
    ],
)
def test_the_sentence_names_what_limits_the_kernel(function, shape, rows, words):
    assert words in profile_of(function, shape, rows).limit


def thirds(x):
    """Much more work for the chip than the one operation that it names."""
    return x // 3


def test_the_roofline_is_that_of_the_kernels_own_arithmetic_and_bytes():
    result = profile_of(lambda x: jax.lax.div(x, x), (2560, 256), 32, "i")
    assert result.roofline.vector_us == pytest.approx(2560 * 256 / 64 / 40 / 1800)
    assert result.roofline.hbm_us == pytest.approx(2 * 2560 * 256 * 4 / 1.6e6)
    assert result.busy["vector.V"] * result.time_us > 10 * result.roofline.vector_us
    product = profile_of(lambda x: jnp.exp(x @ x), (2560, 64), 64)
    assert product.traffic.workspace > 0
    assert product.roofline.hbm_us == pytest.approx(2 * 2560 * 64 * 4 / 1.6e6)
    assert product.roofline.cube_us == pytest.approx(40 * 64**3 / 1024 / 20 / 1800)


def test_the_roofline_follows_a_loop_whose_length_is_an_operand():
    def kernel(count_ref, x_ref, y_ref):
        y_ref[...] = jax.lax.fori_loop(0, count_ref[0], lambda _, y: y * y, x_ref[...])

    x = jax.ShapeDtypeStruct((8, 128), "f")
    call = pl.pallas_call(kernel, x, grid_spec=pltpu.PrefetchScalarGridSpec(1, (1,)))
    [program] = ascend.compile(call, jax.ShapeDtypeStruct((1,), "i"), x)
    roofline = ascend.profile(program, {program.operands[0].name: [100]}).roofline
    assert roofline.vector_us == pytest.approx(100 * 16 / 40 / 1800)


def softmax(x):
    return jax.nn.softmax(x, axis=1)


@pytest.mark.parametrize(
    ("function", "columns", "rows", "dtype", "helps"),
    [
        (costly, 64, 1, "f", True),
        (softmax, 128, 2, "f", True),
        (jnp.abs, 128, 1, "f", True),
        (lambda x: costly(costly(x)), 256, 32, "f", False),
        (thirds, 256, 32, "i", False),
        (lambda x: jnp.cumsum(x, 1), 128, 64, "f", False),
    ],
)
def test_larger_blocks_are_advised_only_where_they_help(function, columns, rows, dtype, helps):
    before, after = (profile_of(function, (10240, columns), n, dtype) for n in (rows, 4 * rows))
    assert ("larger blocks" in before.limit) == helps
    assert (after.time_us < 0.8 * before.time_us) == helps


def test_each_remedy_for_instruction_fetch_helps():
    def stretch(_, x):
        for _ in range(60):
            x = x * x + 0.1
        return x

    def unrolled(x):
        return reduce(lambda x, number: stretch(number, x), range(5), x)

    many_steps = profile_of(unrolled, (320, 64), 1)
    assert "instruction fetch" in many_steps.limit and "larger blocks" in many_steps.limit
    assert profile_of(unrolled, (320, 64), 8).time_us < many_steps.time_us / 2
    one_step = profile_of(unrolled, (40, 64), 1)
    assert "instruction fetch" in one_step.limit and "fori_loop" in one_step.limit
    rolled = profile_of(lambda x: jax.lax.fori_loop(0, 5, stretch, x), (40, 64), 1)
    assert rolled.time_us < one_step.time_us


def test_more_grid_steps_help_where_they_are_advised():
    before, after = (profile_of(costly, (1280, 256), rows) for rows in (320, 32))
    assert "more parallel grid steps" in before.limit and after.time_us < before.time_us / 2


def test_the_critical_path_blames_the_costly_line():
    result = profile_of(costly, (2560, 256), 32)
    worst = result.critical_path[0]
    assert (worst.instruction, worst.pipe) == ("TEXP", "vector.V")
    assert worst.source.line == costly.__code__.co_firstlineno + 2
    assert f"The costliest line is {worst.source}" in result.limit
    assert result.roofline.vector_us == pytest.approx(12 * 2560 * 256 / 64 / 40 / 1800)
    for words in ("us modelled", f"{worst.source}", "2.5 MiB loaded and 2.5 MiB stored", "/184"):
        assert words in str(result)


def test_the_trace_has_named_tracks_of_slices_that_never_overlap(tmp_path):
    result = profile_of(lambda x: jnp.exp(x @ x), (2560, 64), 64)
    result.write_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    tracks = defaultdict(list)
    for x in (x for x in events if x["ph"] == "X"):
        tracks[names[x["tid"]]].append((x["ts"], x["ts"] + x["dur"], x["name"]))
    assert all(a[1] <= b[0] + 1e-6 for spans in tracks.values() for a, b in pairwise(spans))
    assert tracks["launches"][0][1] == pytest.approx(result.time_us, abs=1e-3)
    assert "TMATMUL" in {x[2] for x in tracks["cube.M"]}
    assert "TEXP" in {x[2] for x in tracks["vector1.V"]}


def test_a_long_timeline_is_cut_short(monkeypatch):
    whole = profile_of(costly, (20480, 256), 32).timeline
    for module in (engine, profile):
        monkeypatch.setattr(module, "MAX_SPANS", 200)
    cut = profile_of(costly, (20480, 256), 32).timeline
    assert 0 < len(cut) <= 200 < len(whole) and cut[0] == whole[0]


def test_files_are_not_replaced_unless_that_is_asked_for(tmp_path):
    result, path = profile_of(jnp.abs, (8, 128), 8), tmp_path / "t.svg"
    path.write_text("mine")
    with pytest.raises(ascend.AscendError, match="already exists"):
        result.write_picture(path)
    assert path.read_text() == "mine"
    result.write_picture(path, overwrite=True)
    assert "<svg" in path.read_text() and list(tmp_path.iterdir()) == [path]


def test_the_command_profiles_every_launch(run):
    result = run("profile k.py:twice i32[1]=2 f32[4,8] --trace t.json --chip 910_9362")
    assert result.out.count("on the 910_9362") == 3 and "3 launches" in result.out
    assert "exists" in run("profile k.py:twice i32[1]=2 f32[4,8] --trace t.json").error
    assert "End it in .png" in run("profile k.py:pick i32[1] f32[4,8] --picture t.txt").error
    assert "its own file" in run("profile k.py:pick --trace o.png --picture ./o.png").error
    Path("p.txt").write_text(run("inspect k.py:pick i32[1] f32[4,8]").out)
    assert "depends on the values in `index`" in run("profile p.txt").error
    [data] = json.loads(run("profile p.txt i32[1]=2 --json").out)
    assert data["traffic"]["loaded"] == 32 and data["time_us"] > data["launch_us"]
