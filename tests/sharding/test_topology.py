import pytest

from sharding import Layout, ShardingError, find_topology, parse_layout
from sharding.collectives import Group
from sharding.cost import Collective, collective_us

FILE = """format = 1
startup_us = 5

[[level]]
name = "board"
size = 4.0
wiring = "mesh"
gb_per_s = 10

[network]
servers = 2
gb_per_s = 2
efficiency = 0.5
latency_us = 7
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rack.toml").write_text(FILE)
    return tmp_path / "rack.toml"


def test_a2_is_a_mesh_of_eight_and_a3_four_cards_with_a_faster_link_inside():
    a2, a3 = find_topology("a2"), find_topology("A3x4")
    assert (a2.devices, a2.levels[0].size, a2.levels[0].wiring) == (8, 8, "mesh")
    assert a3.spans == (2, 8, 32) and a3.levels[0].gb_per_s > a3.levels[1].gb_per_s


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(path, encoding):
    clean = parse_layout(f"tp=8,topology={path}")
    path.write_bytes(FILE.replace("\n", "\r\n\r\n").encode(encoding))
    assert parse_layout(str(clean)) == clean and clean.topology.spans == (4, 8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "Upgrade"),
        ("size = 4.0", "size = 4.5", "`size` in level 1 is 4.5"),
        ("size = 4.0", "size = 1000", "2,000 devices"),
        ("gb_per_s = 10", "", "`gb_per_s` in level 1 is missing"),
        ("gb_per_s = 2", "gb_per_s = nan", r"`gb_per_s` in \[network\] is nan"),
        ("latency_us", "latency", "unknown key, `latency`.*latency_us"),
        ('"mesh"', '"ring"', '"switch" or "mesh"'),
        ('"mesh"', '"uplink"', "no level below"),
        ("[[level]]", "[level]", r"needs a \[\[level\]\]"),
        ("[[level]]", "[[level]", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_key(path, old, new, message):
    path.write_text(FILE.replace(old, new))
    with pytest.raises(ShardingError, match=f"rack.toml.*{message}"):
        find_topology(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("h100", "Choose a2 or a3"), ("a2x0", "1 to 128 servers"), ("none.toml", "Cannot read")],
)
def test_an_unknown_topology_is_refused(name, message):
    with pytest.raises(ShardingError, match=message):
        find_topology(name)


@pytest.mark.parametrize(
    ("kind", "devices", "expected"),
    [
        # 80 kB in pieces. A mesh's link carries one piece, at 10 kB a microsecond.
        ("all-gather", range(2), 5 + 4),
        ("all-gather", range(4), 5 + 2),
        ("all-reduce", range(4), 5 + 2 * 2),
        # The port to the network carries four pieces of 10 kB, at 1 kB a microsecond.
        ("all-to-all", range(8), 5 + 7 + 40),
        ("reduce-scatter", (0, 4), 5 + 7 + 40),
    ],
)
def test_a_collective_takes_as_long_as_its_busiest_link(path, kind, devices, expected):
    collective = Collective(kind, (tuple(devices),), 80_000)
    assert collective_us(collective, find_topology(path)) == pytest.approx(expected)


def test_an_uplink_shares_the_port_below_it(path):
    path.write_text(FILE.replace("[network]", '[network]\nwiring = "uplink"'))
    collective = Collective("all-gather", (tuple(range(8)),), 80_000)
    assert collective_us(collective, find_topology(path)) == pytest.approx(5 + 7 + 40 + 1)


@pytest.mark.parametrize(
    ("topology", "tp", "neighbours"),
    [("a3", 8, 2), ("a3", 2, 1), ("a2", 8, 1), ("a2x2", 16, 8), ("a3x2", 16, 8), ("a3", 3, 1)],
)
def test_neighbours_share_a_server_or_else_a_card(topology, tp, neighbours):
    layout = Layout(tp=tp, topology=topology)
    assert Group(layout, layout.degree_axes("tp")).neighbours == neighbours
