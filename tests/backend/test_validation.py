"""The timing model against published hardware times, and the tables that hold them."""

import json
import re
import signal
import statistics
import subprocess
import sys
from dataclasses import replace

import fit_launch
import leave_one_out
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_xla_backend import AscendError
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.validation import predict as predicting
from ascend_xla_backend.validation.families import rebuild
from ascend_xla_backend.validation.predict import errors_by_group, predict, predict_all
from ascend_xla_backend.validation.rows import MEASURED, read_rows
from tests.support import ROOT

ROWS = {row.id: row for row in read_rows()}
MANUAL = (ROOT / "docs/timing.md").read_text()
HEADER = "id,kernel,device,shape,dtype,schedule,time_us"
ADD = 'a,add,A2 910B1,64x8192,fp16,"V1; 48 cores; tile 4096; single buffer",'


@pytest.mark.slow
def test_the_model_is_as_close_to_the_hardware_as_the_manual_says():
    predictions = list(predict_all(ROWS.values()))
    assert not any(x.is_extrapolated for x in predictions)
    errors = errors_by_group(predictions)
    counts = {"grade A": 14, "F1": 8, "K3": 6, "K4": 7}
    assert {group: len(errors[group]) for group in counts} == counts
    assert statistics.median(errors["grade A"]) <= 0.10 and max(errors["grade A"]) <= 0.25
    assert all(statistics.median(errors[family]) <= 0.25 for family in ("F1", "K3", "K4"))
    for group, sizes in errors.items():
        figures = f"| {len(sizes)} | {statistics.median(sizes):.1%} | {max(sizes):.1%} |"
        assert re.search(rf"(?im)^\| {group} \|.*{re.escape(figures)}$", MANUAL), (group, figures)


@pytest.mark.slow
def test_the_leave_one_out_errors_are_those_of_the_manual_and_the_readme():
    """If the model has changed, run scripts/leave_one_out.py and copy its table."""
    sizes = []
    for line, name, cell in re.findall(r"(?m)^(\| (m\d+) \| (.*?) \|.*)$", MANUAL):
        row = ROWS[name]
        refitted = {key: float(value) for key, value in re.findall(r"`(\w+)` ([^,]+)", cell)}
        assert list(refitted) == leave_one_out.constants_resting_on(row)
        error = predict(row, refitted).error
        result = leave_one_out.HeldOut(row, predict(row).error, error, refitted)
        assert leave_one_out.format_result(result) == line
        sizes.append(abs(error))
    assert len(sizes) == 13
    summary = f"{statistics.median(sizes):.0%} at the median and {max(sizes):.0%} at worst"
    for text in (MANUAL, (ROOT / "README.md").read_text()):
        assert summary in " ".join(text.split())


def test_the_launch_cost_is_the_one_that_fits_the_vendors_short_kernels():
    kernels = fit_launch.short_kernels()
    speeds = find_chip("910B3").speeds
    assert vars(fit_launch.fit(kernels)) == pytest.approx(vars(speeds))
    errors = [x.error(speeds) for x in kernels]
    median = statistics.median(map(abs, errors))
    assert len(errors) == 19 and median <= 0.1 and max(errors) <= 0.15
    summary = (
        f"{median:.0%} at the median, from {-min(errors):.0%} too fast to {max(errors):.0%} too"
    )
    assert summary in " ".join(MANUAL.split())


def test_a_fit_finds_a_constant_without_seeing_the_row_that_is_held_out():
    def made_up(name, cost):
        return replace(ROWS[name], time_us=predict(ROWS[name], {"hbm_write_cost": cost}).time_us)

    held_out = made_up("m071", 1.2)
    other = replace(made_up("m071", 2.2), id="other")
    result = leave_one_out.hold_out(held_out, [held_out, other])
    assert result.refitted == {"hbm_write_cost": pytest.approx(2.2, rel=0.03)}
    assert result.error > 0.1


@pytest.mark.parametrize("name", ["m028", "m037", "m050", "m060", "m071", "m076", "m088"])
def test_a_row_of_each_family_is_within_a_quarter(name):
    assert abs(predict(ROWS[name]).error) < 0.25


def test_a_prediction_owes_nothing_to_the_rows_name_or_time():
    row = ROWS["m050"]
    assert predict(replace(row, id="x", time_us=None, grade="")).time_us == predict(row).time_us


@pytest.mark.parametrize(
    ("name", "old", "new", "least", "most"),
    [
        ("m050", "M=1536 N=1536 K=1536", "M=3072 N=3072 K=3072", 4, 8),
        ("m050", "4x6 cores", "2x3 cores", 2, 4),
        ("m050", "double buffers", "single buffer", 1.2, 3),
        ("m050", "128x256x64", "64x64x64", 1.5, 4),
        ("m071", "48 cores", "8 cores", 2, 6),
        ("m071", "tile 16384", "tile 256", 1.5, 5),
        ("m071", "single buffer", "double buffer; inputs bypass L2", 0.6, 0.9),
        ("m076", "tile 64x1024", "tile 64x64", 1.01, 3),
        ("m076", "12288x12288", "12288x12287", 1.05, 2.5),
        ("m080", "tile 64x256", "tile 64x256; each column quarter 4 times", 1.5, 3.5),
        ("m064", "Skv=4096", "Skv=1024", 0.25, 0.5),
        ("m060", "Sq=4096 Skv=4096", "Sq=8192 Skv=8192", 2.5, 4),
        ("m064", "Skv=4096", "Skv=128", 0.1, 0.25),
        ("m064", "D=128", "D=64", 0.6, 0.99),
        ("m064", "D=128", "D=256", 1.2, 2.5),
        ("m064", "rows each", "rows each; 64 keys per matmul", 1.01, 2),
        ("m050", "4x6 cores", "1 core", 12, 24),
        ("m080", "tile 64x256", "tile 64x256; rows not 512-byte aligned", 1.5, 2.5),
        ("m081", "tile 64x256", "tile 64x256; aligned rows", 0.4, 0.7),
        ("m040", "chunk=128", "chunk=64", 1.1, 2),
        ("m031", "T=8", "T=16", 1.8, 2),
        ("m037", "seqs=16", "seqs=4", 0.2, 0.3),
        ("m040", "24 persistent blocks", "12 persistent blocks", 1.7, 2.3),
    ],
)
def test_each_clause_is_a_parameter(name, old, new, least, most):
    assert least < predict(reworded(name, old, new)).time_us / predict(ROWS[name]).time_us < most


def reworded(name, old, new):
    cells = {x: getattr(ROWS[name], x).replace(old, new) for x in ("shape", "dtype", "schedule")}
    row = replace(ROWS[name], **cells)
    assert row != ROWS[name]
    return row


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("m082", "matrix 4 times", "matrix read four times"),
        ("m077", "quarter 4 times", "quarter read 4 times"),
        ("m077", "each column quarter 4 times", "4 column quarters, each 4 times"),
        ("m081", "64x256", "64x256; rows not 512-byte aligned"),
        ("m079", "every core reads all, ", ""),
        ("m072", "inputs bypass", "x and y bypass"),
        ("m072", "inputs bypass L2", "x bypasses L2; L2 bypass for y"),
        ("m072", "double buffer", "ping-pong"),
        ("m050", "4x6 cores", "24 cores"),
        ("m050", "4x6 cores", "24 cores (4x6)"),
        ("m050", "4x6 cores", "4x6 cores (384x256 each, last column 256)"),
        ("m050", "fp16 in; fp32 out", "fp32 out, fp16 in"),
        ("m027", "state fp32", "state fp32; bf16 in"),
        ("m037", "fp16; gate fp32", "gate fp32; fp16"),
        ("m064", "1 cube cores", "one cube core; Q K^T four tiles ahead"),
    ],
)
def test_another_wording_gives_the_same_kernel(name, old, new):
    first, second = rebuild(ROWS[name]), rebuild(reworded(name, old, new))
    assert (str(first.program), first.bypass_l2) == (str(second.program), second.bypass_l2)


def test_inputs_and_outputs_may_both_bypass_l2():
    assert rebuild(reworded("m072", "inputs", "inputs and output")).bypass_l2 == ("x", "y", "z")


def test_a_large_batch_moves_one_state_while_it_works_on_another():
    assert abs(predict(ROWS["m030"]).error) < 0.15


@pytest.mark.parametrize("name", ["m033", "m037", "m038", "m040"])
def test_a_long_row_is_extrapolated_to_what_the_whole_would_give(name, monkeypatch):
    whole = predict(ROWS[name])
    monkeypatch.setattr(predicting, "WHOLE_EVENTS", 1_500_000)
    extrapolated = predict(ROWS[name])
    assert extrapolated.is_extrapolated and not whole.is_extrapolated
    # At so small a budget the shorter runs fit in L2, which those at the real one do not.
    assert extrapolated.time_us == pytest.approx(whole.time_us, rel=0.03)


@pytest.mark.parametrize(
    ("name", "shape", "reason"),
    [
        ("m050", "M=61440 N=61440 K=61440", "too large to simulate"),
        ("m050", "M=98304 N=98304 K=98304", "row stride of 98,304"),
        ("m059", "heads=64 Sq=65536 Skv=65536 D=128", "too large to simulate"),
        ("m083", "4096 elements, issued 999999999 times", "too large to simulate"),
        ("m027", "B=99999 T=8 Hk=48 Hv=96 K=128 V=128", "too large to simulate"),
        ("m037", "seqs=999999999 T=128000000 Hk=16 Hv=999999984 K=128 V=128", "has 64 GiB"),
        ("m076", "999999999x999999999", "has 64 GiB"),
    ],
)
def test_an_oversized_row_is_refused_before_it_is_simulated(name, shape, reason, monkeypatch):
    monkeypatch.delattr(predicting, "Simulation")
    assert reason in predict(replace(ROWS[name], shape=shape)).reason


STUCK = """
import os, signal, threading
from types import SimpleNamespace
from ascend_xla_backend.timing import engine
from ascend_xla_backend.validation.predict import predict, predict_all
from ascend_xla_backend.validation.rows import read_rows

def simulate(run):  # as deaf to signals as native code, and it never ends
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
engine.load_library = lambda: SimpleNamespace(AscendSimulate=simulate)
[row] = (x for x in read_rows() if x.id == "m088")
"""


@pytest.mark.parametrize("call", ["list(predict_all([row]))", "predict(row)"])
def test_ctrl_c_does_not_wait_for_the_native_model(call):
    command = [sys.executable, "-c", STUCK + call]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=60)
    assert child.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"schedule": "G1; 4x6 cores; by magic"}, "'by magic' is not understood"),
        ({"schedule": "G1; 8x8 cores"}, "core groups"),
        ({"schedule": "G1; 1x1 cores (384x256)"}, "disagree: 384x256 for each core takes 4x6"),
        ({"schedule": "G1; 12 cores; 4x6 cores"}, "disagree"),
        ({"schedule": "G1; 4x6 cores (384x256, last column 128)"}, "disagree"),
        ({"shape": "M=1536 N=1536"}, "does not give K"),
        ({"device": "H100"}, "no chip fits"),
        ({"dtype": "fp8"}, "not known"),
        ({"kernel": "sort"}, "not been rebuilt"),
    ],
)
def test_a_row_that_cannot_be_built_has_no_time_and_says_why(change, reason):
    prediction = predict(replace(ROWS["m050"], **change))
    assert prediction.time_us is None and reason in prediction.reason


SMALL = [x for x in ROWS.values() if x.id in ("m027", "m050", "m059", "m083", "m088")]
NUMBERS = st.sampled_from(["0", "1", "3", "16", "48", "100", "256", "-1", "x"])


@settings(max_examples=150)
@given(st.sampled_from(SMALL), st.sampled_from(["shape", "schedule", "device"]), st.data())
def test_any_numbers_in_a_row_give_a_time_or_a_reason(row, cell, data):
    words = re.split(r"(\d+)", getattr(row, cell))
    if len(words) > 1:
        words[data.draw(st.sampled_from(range(1, len(words), 2)))] = data.draw(NUMBERS)
    prediction = predict(replace(row, **{cell: "".join(words)}))
    assert prediction.reason or prediction.time_us > 0


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("time_us", "Time (us)", 1).encode(),
        lambda text: text.replace("time_us", "Time \N{MICRO SIGN}s", 1).encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: ("Timings\n" + text + ",,,\n").encode(),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(save, tmp_path):
    (tmp_path / "t.csv").write_bytes(save(MEASURED.read_text()))
    assert read_rows(tmp_path / "t.csv") == list(ROWS.values())


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("a,b\n1,2", "has no header"),
        (HEADER.replace("time_us", "Time (ms)"), "Give microseconds"),
        (f"{HEADER}\n{ADD}soon", r"t.csv:2: time_us is 'soon'"),
        (f"{HEADER}\n{ADD}1,2", "t.csv:2: this row has 8 cells"),
    ],
)
def test_a_bad_table_is_refused_at_its_line(text, fault, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(AscendError, match=fault):
        read_rows(tmp_path / "t.csv")


@pytest.mark.parametrize("cell", ["n/a", "#N/A", "NaN", "-"])
def test_a_time_that_says_there_is_none_reads_as_empty(cell, tmp_path):
    (tmp_path / "t.csv").write_text(f"{HEADER}\n{ADD}{cell}")
    assert [row.time_us for row in read_rows(tmp_path / "t.csv")] == [None]


def test_the_command_prints_a_time_or_null_for_each_row(run, tmp_path):
    (tmp_path / "t.csv").write_text(f"{HEADER}\n{ADD}\nb,sort,A2,8,fp16,V3,5\n{ADD}12")
    first, second, third = json.loads(run("validate t.csv --json").out)
    assert first == third and first["id"] == "a" and first["predicted_us"] > 1
    assert second == {"id": "b", "predicted_us": None}
    assert "V1        1 rows, off by" in run("validate t.csv --picture p.png").out
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
