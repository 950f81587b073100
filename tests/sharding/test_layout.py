import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharding import Layout, ShardingError, parse_layout
from sharding.layout import Extent

MODEL = [Extent("heads", 4, "heads"), Extent("experts", 12, "experts")]


@pytest.mark.parametrize(
    ("name", "exchange", "chip"), [("a2", "all_gather", "910B3"), ("a3", "all_to_all", "910_9382")]
)
def test_the_official_layouts_are_tp_8_with_whole_experts(name, exchange, chip):
    layout = parse_layout(name)
    assert (layout.devices, layout.dp, layout.tp, layout.exchange) == (8, 1, 8, exchange)
    assert (layout.ways("experts"), layout.ways("expert_mlp")) == (8, 1)
    assert (layout.topology.chip, str(layout)) == (chip, name)


def test_a_layout_reads_the_same_however_it_is_typed():
    expected = Layout(dp=2, tp=4, ep=8, exchange="all_to_all")
    assert parse_layout(" DP = 2, tp=4 ,ep=8,sp=1,exchange=All-To-All,") == expected
    assert parse_layout("A2,dp=2,tp=4,exchange=all_to_all") == expected
    assert parse_layout(None) == Layout() and parse_layout(expected) is expected


def test_a_topology_brings_its_exchange_but_an_official_layout_keeps_its_own():
    assert parse_layout("dp=8,ep=8", "a3").exchange == "all_to_all"
    assert parse_layout("a2", "a3").exchange == "all_gather"
    assert Layout(dp=3, tp=8).topology.name == "a2x3"


@given(st.integers(1, 12), st.integers(1, 12), st.data())
def test_any_degrees_cut_each_axis_as_they_say_and_print_as_they_parse(dp, tp, data):
    layout = Layout(
        dp=dp,
        tp=tp,
        ep=data.draw(st.sampled_from([n for n in range(1, 145) if dp * tp % n == 0])),
        exchange=data.draw(st.sampled_from([None, "all_gather", "all_to_all"])),
        all_reduce=data.draw(st.sampled_from(["flat", "hierarchical"])),
        topology=data.draw(st.sampled_from([None, "a3x18", "a2x20"])),
    )
    assert [layout.ways(axis) for axis in ("slots", "heads", "experts")] == [dp, tp, layout.ep]
    assert parse_layout(str(layout)) == layout


@given(st.text("dtpsce=,0128 a3x-", max_size=16))
def test_any_text_gives_a_layout_or_a_refusal(text):
    try:
        assert parse_layout(text).devices >= 1
    except ShardingError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a4", "cannot hold 'a4'. Give a2, a3"),
        ("", "cannot hold ''"),
        ("xp=2", "The keys are pp, dp, sp, tp"),
        ("pp=2,stages=3", "a count of layers for each stage"),
        ("pp=2,stages=0+2", "Give a whole number from 1"),
        ("pp=2,tp=2,ep=4", "ep=4 does not divide its 2 devices"),
        ("tp=0", "tp is 0. Give a whole number"),
        ("tp=2.5", "tp is '2.5'"),
        ("tp=2,tp=4", "gives tp twice"),
        ("cp=8", "cp=8 does not divide a replica's 1 devices.*nearest that can:.*tp=8,cp=8"),
        ("dp=2,sp=2,tp=2,cp=8", "replica's 4 devices.*nearest that can:.*sp=2,tp=4,cp=8"),
        ("tp=2,exchange=ring", "Choose all_gather or all_to_all"),
        ("dp=999999,tp=999999", "the limit is 1,024"),
        ("ep=8", "ep=8 does not divide its 1 devices.*nearest that can:.*dp=8,ep=8"),
        ("a3,dp=2", "16 devices, and the topology a3 has 8.*nearest that can:.* a3;"),
    ],
)
def test_a_bad_layout_is_refused_with_the_reason(text, message):
    with pytest.raises(ShardingError, match=message):
        parse_layout(text)


@pytest.mark.parametrize(
    ("text", "reason", "nearest"),
    [
        ("tp=8,ep=4", "4 heads do not divide among 8 ranks", "dp=2,tp=4,ep=4"),
        ("dp=8,ep=8", "12 experts do not divide among 8 ranks", "dp=8,ep=4"),
        ("tp=3", "4 heads do not divide among 3 ranks", "tp=2"),
    ],
)
def test_a_layout_that_cuts_a_model_badly_names_the_nearest_that_do_not(text, reason, nearest):
    with pytest.raises(ShardingError, match=reason) as refusal:
        parse_layout(text).check(MODEL)
    offered = re.search(r"that can: (.*)\.$", str(refusal.value))[1].split("; ")
    assert offered[0] == nearest
    for other in offered:
        parse_layout(other).check(MODEL)


def test_stages_take_consecutive_layers_and_the_earlier_ones_take_any_extra():
    assert Layout(pp=3).stage_layers(8) == [range(3), range(3, 6), range(6, 8)]
    uneven = parse_layout("pp=2,tp=2,stages=3+5")
    assert uneven.stage_layers(8) == [range(3), range(3, 8)]
    assert (uneven.devices, uneven.stage_devices, str(uneven)) == (4, 2, "pp=2,tp=2,stages=3+5")
