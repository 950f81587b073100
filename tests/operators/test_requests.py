from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascend_xla_backend import AscendError
from ascend_xla_backend.operators.cases import draw
from ascend_xla_backend.operators.maths import trace
from ascend_xla_backend.operators.request import read_request
from ascend_xla_backend.operators.specification import CASES, Input, read_specification
from tests.support import ROOT

CLEAN = 'function = "m.py:f"\ntarget_us = 9.0\n[inputs]\nx = {shape = [2, 3], dtype = "float32"}\n'


def read(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return read_specification(read_request(str(path)).table)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("9.0", "9").replace("3]", "3.0]").replace("float32", "FP32"), "utf-8"),
        (CLEAN.split("[inputs]")[0] + '[[inputs]]\nname = "x"\nshape = [2, 3]', "utf-8"),
    ],
)
def test_a_request_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert read(tmp_path / "a.toml", text, encoding) == read(tmp_path / "b.toml", CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("target_us", "tolerence", "Write `tolerance`"),
        ("9.0", "nan", "`target_us` is nan"),
        ("[2, 3]", "[2, 0]", r"`inputs.x.shape` is \[2, 0\]"),
        ('"float32"', '"float64"', "one of float32"),
        ('"float32"', '"f16", range = [0, 1e6]', "within float16"),
        ('function = "m.py:f"', "", "needs one of `function`"),
        ("target_us = 9.0", "format = 2", "Upgrade"),
        ("target_us = 9.0", 'name = "a; import os"', "`name` is"),
        ("[inputs]", "[inputs", "not valid TOML"),
    ],
)
def test_a_fault_in_a_request_is_named(tmp_path, old, new, message):
    with pytest.raises(AscendError, match=message):
        read(tmp_path / "a.toml", CLEAN.replace(old, new))


KEYS = st.sampled_from("x inputs shape dtype range cases constants chip name tolerance".split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS | st.just("int8"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.dictionaries(KEYS, VALUES, max_size=1), st.dictionaries(KEYS, VALUES, max_size=1))
def test_any_table_is_refused_or_reads_back_as_it_is_stored(outer, inner):
    specification = None
    with suppress(AscendError):
        table = {"formula": "", "inputs": {"x": {"shape": [2]} | inner}} | outer
        specification = read_specification(table)
    assert not specification or read_specification(specification.as_data()) == specification


def test_the_cases_are_in_range_and_are_what_they_say():
    inputs = {"x": Input((64, 99), "float32", (-2, 6)), "n": Input((999,), "int32", (3, 5))}
    cases = {name: draw(name, inputs | {"s": Input((), "float16", (1, 2))}) for name in CASES}
    for x, n, s in cases.values():
        assert x.min() >= -2 and x.max() <= 6 and set(n) <= {3, 4, 5} and 1 <= s <= 2
    assert set(cases["random"][1]) == {3, 4, 5} and set(cases["extremes"][0].flat) == {-2, 6}
    assert len(set(cases["ties"][0].flat)) == 4
    x = abs(cases["tails"][0])
    assert np.median(x) < 0.1 and np.median(x[-1]) > 1 and np.median(x[:, -1]) > 1


def test_the_examples_trace_at_their_shapes():
    paths = sorted((ROOT / "examples/operators").glob("*.toml"))
    requests = [read_request(str(path)) for path in paths]
    assert len({trace(read_specification(x.table), x.folder).fingerprint for x in requests}) >= 8
