"""The timing model against published hardware times, and the tables that hold them."""

import json
import re
import statistics
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_xla_backend import AscendError
from ascend_xla_backend.validation.predict import errors_by_group, predict, predict_all
from ascend_xla_backend.validation.rows import MEASURED, read_rows

ROWS = {row.id: row for row in read_rows()}
HEADER = "id,kernel,device,shape,dtype,schedule,time_us"
ADD = 'a,add,A2 910B1,64x8192,fp16,"V1; 48 cores; tile 4096; single buffer",'


@pytest.mark.slow
def test_the_model_is_as_close_to_the_hardware_as_the_manual_says():
    errors = errors_by_group(predict_all(ROWS.values()))
    counts = {"grade A": 14, "F1": 8, "K3": 6, "K4": 7}
    assert {group: len(errors[group]) for group in counts} == counts
    assert statistics.median(errors["grade A"]) <= 0.10 and max(errors["grade A"]) <= 0.25
    assert all(statistics.median(errors[family]) <= 0.25 for family in ("F1", "K3", "K4"))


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
        ("m071", "tile 16384", "tile 1024", 1.02, 3),
        ("m071", "single buffer", "double buffer; inputs bypass L2", 0.6, 0.9),
        ("m076", "tile 64x1024", "tile 64x64", 1.01, 3),
        ("m076", "12288x12288", "12288x12287", 1.05, 2.5),
        ("m080", "tile 64x256", "tile 64x256; each column quarter 4 times", 1.5, 3.5),
        ("m064", "Skv=4096", "Skv=1024", 0.25, 0.5),
        ("m060", "Sq=4096 Skv=4096", "Sq=8192 Skv=8192", 2.5, 4),
        ("m031", "T=8", "T=16", 1.8, 2),
        ("m037", "seqs=16", "seqs=4", 0.2, 0.3),
        ("m040", "24 persistent blocks", "12 persistent blocks", 1.7, 2.3),
    ],
)
def test_each_clause_is_a_parameter(name, old, new, least, most):
    row = ROWS[name]
    other = replace(row, shape=row.shape.replace(old, new), schedule=row.schedule.replace(old, new))
    assert least < predict(other).time_us / predict(row).time_us < most


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"schedule": "G1; 4x6 cores; by magic"}, "'by magic' is not understood"),
        ({"schedule": "G1; 8x8 cores"}, "core groups"),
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
        (f"{HEADER}\n{ADD}soon", r"t.csv:2: time_us is 'soon'"),
        (f"{HEADER}\n{ADD}1,2", "t.csv:2: this row has 8 cells"),
    ],
)
def test_a_bad_table_is_refused_at_its_line(text, fault, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(AscendError, match=fault):
        read_rows(tmp_path / "t.csv")


def test_the_command_prints_a_time_or_null_for_each_row(run, tmp_path):
    (tmp_path / "t.csv").write_text(f"{HEADER}\n{ADD}\nb,sort,A2,8,fp16,V3,5\n{ADD}12")
    first, second, third = json.loads(run("validate t.csv --json").out)
    assert first == third and first["id"] == "a" and first["predicted_us"] > 1
    assert second == {"id": "b", "predicted_us": None}
    assert "V1        1 rows, off by" in run("validate t.csv --picture p.png").out
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
