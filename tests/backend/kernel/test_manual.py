"""docs/compiler.md shows what the compiler prints, and lists the passes that it has."""

import re
from pathlib import Path

import pytest

from ascend_xla_backend.kernel.compiler import PASS_NAMES, RELEASED_NAMES
from tests.support import ROOT

PAGE = (ROOT / "docs/compiler.md").read_text(encoding="utf-8")
LISTINGS = re.findall(r"After `(\w+)`.*?```ir\n(.*?)```", PAGE, re.DOTALL)


def bare(text):
    """The text without its indentation and its source lines."""
    return re.sub(r"(?m)^ +|  # .*", "", text)


@pytest.fixture
def inspect(run):
    Path("small.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    return lambda name: run(f"inspect small.py:small f32[640,32] f32[32,32] --after {name}").out


def test_each_listing_is_what_its_pass_prints(inspect):
    assert len(LISTINGS) == PAGE.count("```ir") > 0
    for name, listing in LISTINGS:
        assert bare(listing) in bare(inspect(name)), name


def test_the_table_has_every_pass_in_order_with_its_file():
    rows = re.findall(r"(?m)^\| `(\w+)` \| `(\S+\.py)` \|", PAGE)
    assert tuple(name for name, _ in rows) == PASS_NAMES
    assert all((ROOT / "ascend_xla_backend/kernel/passes" / file).is_file() for _, file in rows)


@pytest.mark.parametrize(
    "name", ["interleave", "share", "confine", "hand_off", "cut", "order", "chain"]
)
def test_inspect_still_takes_a_released_name(inspect, name):
    assert inspect(name).startswith("tile kernel")
    assert inspect(name) == inspect(RELEASED_NAMES[name])
