"""`profile` and `tune` with the device `npu`, on a stand-in whose clock is not the model's."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import extend_chip, find_chip
from ascend_xla_backend.runtime.acl import card as acl_card
from ascend_xla_backend.tuning.store import MEASURED, Entry, is_stored, read_store, save
from ascend_xla_backend.user_code import load_function
from tests.release.support import run, run_json

KERNELS = """
import jax
from jax.experimental import pallas as pl
import ascend_xla_backend as ascend

def reference(x):
    return 2 * x

def double(x, rows=64):
    def kernel(x_ref, y_ref):
        y_ref[...] = 2 * x_ref[...]
    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    specs = dict(grid=len(x) // rows, in_specs=[block], out_specs=block, name=f"rows_{rows}")
    return pl.pallas_call(kernel, result, **specs)(x)

whole = ascend.jit(lambda x, index: x[index] + 1)
"""
X = jax.ShapeDtypeStruct((64, 64), np.float32)
TUNE = "ascend_xla_backend tune k.py:double f32[64,64] --try rows=8,64 --reference k.py:reference"
# On this card more core groups cost nothing, and vector work is slow. The model has it reversed.
CARD = extend_chip("card", "910B4", {"launch_group_us": 0, "multiply_by_scalar_cycles": 400})


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text(KERNELS)


@pytest.fixture
def card(stand_in):
    stand_in.configure(soc="Ascend910B4", queueing_us=15)
    stand_in.use_clock(CARD, warm_l2=False)
    return stand_in


def test_a_profile_has_the_cards_time_and_calls_it_measured(card):
    command = "ascend_xla_backend profile k.py:double f32[64,64] --device npu"
    [program] = ascend.compile(load_function("k.py:double"), X, target=CARD)
    [found] = run_json(command)
    assert (found["chip"], found["timing"]) == ("910B4", "measured")
    assert found["time_us"] == pytest.approx(ascend.profile(program).time_us, rel=1e-3)
    whole = "ascend_xla_backend profile k.py:whole f32[4,8] i32[]=3 --device npu"
    valued = command.replace("64]", "64]=1..2")
    for printed in (run(x).printed for x in (command, valued, whole)):
        assert "us measured" in printed and "model" not in printed
    assert "card's chip is the 910B4" in run(f"{command} --chip 910B1").status

    racy = ascend.parse(re.sub(r".*_flag MTE2, V.*\n", "", str(program)))
    with pytest.raises(ascend.AscendError, match="not safe to run on a card"):
        ascend.profile(racy, device="npu")


def test_the_card_picks_the_winner_and_verifies_it(card):
    modelled = run_json(f"{TUNE} --store s.json --chip 910B4")
    assert (modelled["schedule"], modelled["timing"]) == ({"rows": 64}, "modelled")
    measured = run_json(f"{TUNE} --store s.json --device npu")
    assert (measured["schedule"], measured["timing"]) == ({"rows": 8}, "measured")
    [entry] = read_store(Path("s.json"))
    assert (entry.chip, entry.schedule, entry.timing) == ("910B4", {"rows": 8}, "measured")

    card.corrupt("rows_8")
    assert run_json(f"{TUNE} --store s.json --device npu")["schedule"] == {"rows": 64}


def test_a_search_stops_at_a_fault_and_then_goes_on_without_that_schedule(card):
    card.fault("rows_8")
    error = run(f"{TUNE} --store s.json --device npu").status
    assert "At rows=8: A kernel faulted" in error and not Path("s.json").exists()
    trials = run_json(f"{TUNE} --store s.json --device npu")["trials"]
    assert trials[0]["schedule"] == {"rows": 64} and "faulted" in trials[1]["reason"]


def test_a_stored_time_is_measured_only_until_any_release_replaces_it():
    path = Path("s.json")
    chip = find_chip("910B3")
    entry = Entry("k", {"n": 1}, "910B3", {"rows": 8}, 5.0, MEASURED)
    save(entry, path)
    assert read_store(path) == (entry,) and is_stored("k", {"n": 1}, chip, path, only_measured=True)
    # The first release keeps the keys that it does not know, and replaces these.
    contents = json.loads(path.read_text())
    assert contents["format"] == 1
    contents["schedules"][0] |= {"schedule": {"rows": 4}, "time_us": 7.0}
    path.write_text(json.dumps(contents))
    assert not is_stored("k", {"n": 1}, chip, path, only_measured=True)
    save(Entry("k", {"n": 1}, "910B3", {"rows": 8}, 5.0), path)
    assert read_store(path)[0].timing == "modelled"


@pytest.mark.parametrize(
    "command, words",
    [
        ("ascend_xla_backend profile k.py:double f32[64,64] --device gpu", "no device 'gpu'"),
        ("ascend_xla_backend profile k.py:double --device npu --trace t.json", "model's timeline"),
        ("ascend_xla_backend profile k.py:double f32[64,64] --device npu", "CANN is not in"),
        (f"{TUNE} --store s.json --device npu", "CANN is not in"),
        ("ling_jax.tune --model tiny --store s.json --device npu", "CANN is not in"),
    ],
)
def test_with_no_card_nothing_is_modelled_in_its_place(monkeypatch, tmp_path, command, words):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setattr(acl_card, "_PROCESS", acl_card._Process())
    ending = run(command)
    assert words in ending.status and not ending.printed
