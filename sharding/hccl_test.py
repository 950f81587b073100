"""Reads the output of Huawei's hccl_test, which times collectives on the user's own machines.

Its table names neither the collective nor the ranks. Those come from the command line, if the
log holds it above the table, and otherwise from the file's name.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ling_common.text import read_text
from sharding.cost import Kind
from sharding.errors import ShardingError
from sharding.fitting import Measurement, fit_mode
from sharding.topology import Mode, Topology

MAX_FILE_MIB = 4
MAX_MEASUREMENTS = 300
_KINDS: dict[str, Kind] = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
}
_KIND = r"all[_-]?reduce|all[_-]?gather|reduce[_-]?scatter|all[_-]?to[_-]?all"
_PROGRAM = re.compile(r"\b(\w{1,40})_test\b")
_RANKS = re.compile(r"\s(?:-np?|--np)[ =](\d{1,6})\b")
_RANKS_ON_A_SERVER = re.compile(r"\s(?:-p|--npus)[ =](\d{1,6})\b")
_NAME = re.compile(rf"({_KIND})\D*(\d{{1,6}})?", re.IGNORECASE)
_ROW = re.compile(r"\s*(\d{1,15})\s*\|\s*(\d{1,12}(?:\.\d*)?)\s*\|[^|]*(?:\|\s*(\w+))?")


def mode_from_logs(paths: Sequence[Path], topology: Topology) -> Mode:
    """Fits a mode to all the measurements in some logs."""
    measurements = [row for path in paths for row in read_hccl_test(path)]
    if len(measurements) > MAX_MEASUREMENTS:
        raise ShardingError(
            f"The logs hold {len(measurements):,} measurements, and the limit is "
            f"{MAX_MEASUREMENTS}. Run hccl_test over fewer sizes, as -f 2 does."
        )
    basis = f"fitted to your {len(measurements)} hccl_test measurements"
    return replace(fit_mode("hccl_test", measurements, topology), basis=basis)


def read_hccl_test(path: Path) -> list[Measurement]:
    """Returns the rows of every run in a log."""
    named = _NAME.search(path.stem)
    kind = _kind(named[1]) if named else None
    ranks = int(named[2] or 0) if named else 0
    measurements = []
    for number, line in enumerate(read_text(path, ShardingError, MAX_FILE_MIB).splitlines(), 1):
        if row := _ROW.match(line):
            _check_row(f"{path}:{number}", kind, ranks, row)
            assert kind
            measurements.append(Measurement(kind, ranks, int(row[1]), float(row[2])))
        elif given := _RANKS.search(line) or _RANKS_ON_A_SERVER.search(line):
            ranks = int(given[1])
            programs = [name for name in _PROGRAM.findall(line) if name != "hccl"]
            kind = _kind(programs[-1]) if programs else kind
    if not measurements:
        raise ShardingError(
            f"{path} has no rows like `8192 | 43.70 | 0.187 | success`.",
            fix="Give what hccl_test printed.",
        )
    return measurements


def _kind(word: str) -> Kind | None:
    """alltoallv and alltoallvc send what alltoall does, in hccl_test."""
    plain = re.sub(r"[_-]", "", word.lower())
    return next((kind for name, kind in _KINDS.items() if plain.startswith(name)), None)


def _check_row(place: str, kind: Kind | None, ranks: int, row: re.Match[str]) -> None:
    if not kind or ranks < 2:
        raise ShardingError(
            f"{place}: this table is not known to be of an all-reduce, all-gather, reduce-scatter "
            "or all-to-all among two or more ranks.",
            fix="Put its mpirun command above it, or name the file like all_reduce_8.log.",
        )
    if (row[3] or "").lower() == "failed" or not float(row[2]):
        raise ShardingError(f"{place}: this collective failed.", fix="Mend that, and run it again.")
