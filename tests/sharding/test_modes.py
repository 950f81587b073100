"""Modes of collectives, and fitting one to hccl_test's output."""

from dataclasses import replace

import pytest

from sharding import Layout, ShardingError, find_topology
from sharding.fitting import Measurement
from sharding.hccl_test import mode_from_logs, read_hccl_test
from sharding.topology import Mode

A2 = find_topology("a2")
HEADING = """the minbytes is 8192, maxbytes is 67108864, iters is 20, warmup_iters is 5
data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:
"""


def log(kind, ranks, mode):
    sizes = [2**n for n in range(13, 27)]
    times = [Measurement(kind, ranks, size, 0).modelled_us(A2, mode) for size in sizes]
    rows = (
        f"{n:<17} |     {t:<10.2f} |    {n / t / 1e3:.5f}   | success\n"
        for n, t in zip(sizes, times, strict=True)
    )
    return HEADING + "".join(rows)


@pytest.mark.parametrize(
    "true",
    [Mode("", 25, 90, 0.7, 0.5), Mode("", 80, 90, 1.2, 0.5, small_bytes=3 * 2**18, small_us=7)],
)
def test_a_fit_recovers_the_constants_that_made_the_logs(tmp_path, true):
    named = tmp_path / "AllReduce_8p.log"
    named.write_text("\ufeff" + log("all-reduce", 8, true), encoding="utf-8", newline="\r\n")
    joined = tmp_path / "session.txt"
    joined.write_text(
        "$ cd hccl_test; mpirun -n 4 ./bin/all_gather_test -b 8K -e 64M -f 2 -p 4\n"
        + log("all-gather", 4, true)
        + "$ mpirun -f hostfile -np 8 ./bin/alltoallv_test -b 8K -e 64M -f 2 -p 4\n"
        + log("all-to-all", 8, true).replace("success", "NULL")
    )
    assert {(x.kind, x.ranks) for x in read_hccl_test(joined)} == {
        ("all-gather", 4),
        ("all-to-all", 8),
    }
    fitted = vars(mode_from_logs([named, joined], A2))
    for name, value in vars(true).items():
        if name not in ("name", "basis"):
            assert fitted[name] == pytest.approx(value, rel=0.04)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.log", HEADING + "8192 | 40.0 | 0.2 | success", "run.log:3: .* all_reduce_8.log"),
        ("all_reduce_8.log", HEADING, "has no rows"),
        ("all_reduce_8.log", "8192 | 40.0 | 0.2 | failed", "this collective failed"),
        ("all_reduce_8.log", "mpirun -n 8 broadcast_test\n8 | 4.0 | 0.2", "is not known to be"),
        ("all_reduce_8.log", "8192 | 40.0 | 0.2 | success\n" * 301, "the limit is 300"),
    ],
    ids=["unnamed", "empty", "failed", "broadcast", "long"],
)
def test_a_bad_log_is_refused_with_the_reason(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ShardingError, match=message):
        mode_from_logs([tmp_path / name], A2)


def test_a_topology_without_a_mode_has_its_default_in_its_place():
    assert A2.mode("aiv") == A2.mode() != A2.mode("deepep")
    assert replace(A2, startup_us=3).mode().startup_us == 3


@pytest.mark.parametrize(
    ("name", "devices", "words"),
    [
        ("a2", 8, "8 cards, 1 server"),
        ("a2x2", 12, "12 cards, in 2 servers"),
        ("a3", 8, "8 dies on 4 cards, half of a server"),
        ("a3x2", 16, "16 dies on 8 cards, 1 server"),
        ("a3", 1, "1 die on 1 card, in 1 server"),
    ],
)
def test_machines_are_counted_as_their_maker_counts_them(name, devices, words):
    assert find_topology(name).describe(devices) == words


def test_a_layout_that_outgrows_its_topology_is_told_of_more_of_the_same_machine():
    with pytest.raises(ShardingError, match="topology=a3x2, which is 16 dies on 8 cards, 1 server"):
        Layout(tp=16, topology="a3")


@pytest.mark.parametrize(
    ("name", "command", "ranks"),
    [
        ("all_reduce_910b_8.log", "", 8),
        ("allreduce_a2_fp16_8p.log", "", 8),
        ("x.log", "mpirun -n 8 ./bin/all_reduce_test \\\n -b 8K -n 20 -p 8", 8),
        ("x.log", "mpirun -n 16 \\\n ./bin/all_reduce_test -p 8", 16),
        ("x.log", "./bin/all_reduce_test -n 20 -p 4", 4),
    ],
)
def test_no_other_number_is_taken_for_the_ranks(tmp_path, name, command, ranks):
    (tmp_path / name).write_text(f"{command}\n8192 | 40.0 | 0.2 | success")
    assert read_hccl_test(tmp_path / name) == [("all-reduce", ranks, 8192, 40.0)]


def test_what_a_log_does_not_measure_stays_as_in_the_stacks_mode(tmp_path):
    a3 = find_topology("a3")
    (tmp_path / "alltoall_8.log").write_text(log("all-to-all", 8, A2.mode()))
    assert mode_from_logs([tmp_path / "alltoall_8.log"], a3, a3.mode("aiv")).small_us == 5.3
