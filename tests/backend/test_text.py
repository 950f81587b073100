import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ascend_xla_backend as ascend
from ascend_xla_backend.checker.legality import check_legality
from ascend_xla_backend.program.dtypes import NUMPY

# Written by the first release, and never to be regenerated: later ones must still read it.
PATH = Path(__file__).parents[1] / "data" / "program.format1.txt"
STORED = PATH.read_text(encoding="utf-8")


def test_stored_text_still_runs_and_prints_as_it_was():
    program, arrays = ascend.parse(STORED), np.load(PATH.with_suffix(".npz"))
    x = arrays["x"].astype(NUMPY[program.operands[1].dtype])
    np.testing.assert_array_equal(ascend.run(program, arrays["table"], x)[0], arrays["expected"])
    assert str(program) == STORED


def test_text_reads_the_same_however_it_was_saved():
    saved = "\ufeff# a note\n\n" + re.sub(r"(?m)^(  )+", lambda m: "\t" * (len(m[0]) // 2), STORED)
    assert str(ascend.parse(saved.replace("\n", "  \r\n\r\n"))) == STORED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format 1", "format 3", "reads formats 1 to 2"),
        ("chip 910B3", "chip 910X", "no chip '910X'"),
        ("groups", "groops", "expected `groups COUNT`"),
        ("TLOAD", "TLOOD", "no instruction `TLOOD`"),
        ("UB[", "UB(", "is not a tile"),
        ("@workspace", "@nowhere", "no array `nowhere`"),
        ("    wait_flag", "     wait_flag", "the indentation"),
        (" by ", " by -", "expected a statement"),
        ("end\n", "", "but found the end"),
    ],
)
def test_malformed_text_gets_an_error_with_its_line(old, new, message):
    line = STORED[: STORED.index(old)].count("\n") + bool(new)
    with pytest.raises(ascend.AscendError, match=f"p.txt:{line}: .*{message}"):
        ascend.parse(STORED.replace(old, new, 1), "p.txt")


WORDS = list(re.finditer(r"\w+|[^\w\s]", re.sub("#.*", lambda m: " " * len(m[0]), STORED)))


@settings(max_examples=300)
@given(
    st.sampled_from(WORDS),
    st.sampled_from(["", "0", "-1", "1.5", "9" * 12, "x", "V", "u8", ",", "\n"])
    | st.sampled_from([w[0] for w in WORDS]),
)
def test_any_one_word_changed_is_refused_cleanly_or_else_checked(word, replacement):
    text = STORED[: word.start()] + replacement + STORED[word.end() :]
    try:
        program = ascend.parse(text)
    except ascend.AscendError as error:
        assert 1 <= error.source.line <= text.count("\n") + 1
    else:
        assert str(ascend.parse(str(program))) == str(program)
        assert all(isinstance(x, ascend.Diagnostic) for x in check_legality(program))
