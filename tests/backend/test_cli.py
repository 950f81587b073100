import json
from pathlib import Path

import numpy as np
import pytest

from ascend_xla_backend.cli import app
from ascend_xla_backend.cli.arguments import ArraySpec


@pytest.mark.parametrize("name", app.PASSES)
def test_inspect_prints_the_ir_after_any_pass(run, name):
    out = run(f"inspect k.py:pick i32[1] f32[4,8] --set scale=3 --after {name}").out
    chosen = app.PASSES.index(name) >= app.PASSES.index("legalise")
    assert ("TMULS" in out, "3.0  # k.py:7" in out) == (chosen, True)


def test_saved_text_can_be_checked_and_a_fault_in_it_exits_with_1(run):
    text = run("inspect k.py:pick i32[1] f32[4,8] --chip 910B1").out
    Path("p.txt").write_text(text)
    result = run("check p.txt")
    assert result.error == 0 and "unproved: the address in `table` depends on `index`" in result.out
    assert run("check p.txt i32[1]=3").out == "kernel is safe on the 910B1.\n"
    result = run("check p.txt i32[1]=4 --json")
    [fault] = json.loads(result.out)
    assert result.error == 1 and (fault["kind"], fault["file"], fault["line"]) == (
        "bounds",
        "k.py",
        7,
    )


def test_every_launch_is_checked_with_its_own_scalars(run):
    assert run("check k.py:onwards i32[1]=2 f32[4,8]").error == 0
    result = run("check k.py:onwards i32[1]=3 f32[4,8] --json")
    assert result.error == 1 and [x["kind"] for x in json.loads(result.out)] == ["bounds"]


def test_export_gives_each_distinct_kernel_a_folder_with_the_given_inputs(run):
    np.save("table.npy", np.arange(32.0).reshape(4, 8))
    assert run("export k.py:twice i32[1]=2 table.npy --out out").error == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["1_kernel", "2_kernel"]
    assert np.fromfile("out/2_kernel/vectors/o.out.bin", "f").tolist() == list(range(32, 48, 2))
    assert "already exists" in run("export k.py:pick i32[1] table.npy --out out").error


def test_a_function_can_come_from_a_module(run):
    arrays = "f32[1,2,1,8] " * 3 + "f32[1,2,1,8]=-5..0 f32[1,2,1]=0..1"
    out = run(f"check ling_jax.kernels:kda {arrays} --set backend=ascend").out
    assert out == "kda_recurrent is safe on the 910B3.\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check none.py:f", "There is no file none.py"),
        ("check k.py", "is not file.py:function"),
        ("check k.py:other", "has no function `other`"),
        ("check no_module:f", "No module named 'no_module'"),
        ("check none.txt", "Cannot read none.txt"),
        ("check k.py:pick i32[1]", "missing 1 required positional argument"),
        ("check k.py:broken f32[1]", "k.py:16: k.py:broken raised AttributeError"),
        ("check k.py:pick i32[1] f64[4,8]", "f64[4,8] is not an array"),
        ("check k.py:pick i32[1]=1,2 f32[4,8]", "do not fit"),
        ("check k.py:pick i32[1] f32[99999,99999]", "is over 4 GiB"),
        ("check k.py:pick i32[1]=4294967297 f32[4,8]", "do not fit int32"),
        ("check k.py:pick i4[2]=8 f32[4,8]", "do not fit int4"),
        ("inspect jax.numpy:exp f32[1]", "makes no pallas_call"),
        ("inspect k.py:pick --after nothing", "one of frontend, peel"),
        ("inspect k.py:pick i32[1] f32[4,8] --set scale", "is not NAME=VALUE"),
    ],
)
def test_bad_input_gets_a_message(run, command, message):
    assert message in run(command).error


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("u8[2]=0,255", "uint8"),
        ("i16[2]=-300,7", "int16"),
        ("u16[2]=1,65535", "uint16"),
        ("u32[2]=1,4294967295", "uint32"),
        ("i4[2]=-8,7", "int4"),
        ("float8_e4m3fn[2]=-0.5,448", "float8_e4m3fn"),
    ],
)
def test_an_array_can_have_any_type_that_a_kernel_takes(text, dtype):
    array = ArraySpec.parse(text).array(np.random.default_rng(0))
    assert array.dtype.name == dtype
    assert np.float64(array).tolist() == [float(x) for x in text.split("=")[1].split(",")]


def test_what_a_kernel_prints_is_shown_once_and_stays_out_of_the_json(run):
    Path("p.py").write_text(
        "from jax.experimental import pallas as pl\n"
        "from tests.backend.support import as_kernel\n"
        "f = as_kernel(lambda x: (pl.debug_print('first {}', x[0]), x)[1])\n"
    )
    assert run("check p.py:f i32[4]=7").out == "first 7\nkernel is safe on the 910B3.\n"
    assert json.loads(run("check p.py:f i32[4]=7 --json").out) == []
