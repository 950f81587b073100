"""What all the commands share."""

import sys

import pytest
from bench_tile_schedules import bench

from ling_jax.cli.app import run_command


def ending(command, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["command", *arguments])
    with pytest.raises(SystemExit) as ended:
        run_command(command)
    return ended.value.code


def test_advice_on_memory_names_only_the_commands_own_options(monkeypatch):
    def sized(max_num_seqs: int = 1, prefill_chunk: int = 1):
        raise MemoryError

    def plain():
        raise MemoryError

    assert ending(sized, monkeypatch).endswith("Lower --prefill-chunk or --max-num-seqs.")
    assert "out of memory" in ending(plain, monkeypatch) and "--" not in ending(plain, monkeypatch)
    monkeypatch.setattr("bench_tile_schedules.make_workload", lambda *_: plain())
    assert ending(bench, monkeypatch).endswith("Lower --shape.")


def test_the_benchmark_refuses_one_file_for_two_outputs(monkeypatch, tmp_path):
    path = str(tmp_path / "a.png")
    assert "its own file" in ending(bench, monkeypatch, "--out", path, "--plot", path, "--force")
