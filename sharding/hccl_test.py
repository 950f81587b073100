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
_LONGEST_COMMAND = 4096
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
_RANKS_IN_NAME = re.compile(
    r"(?<![a-z0-9])(?:np?|p)?(\d{1,4})(?:p|ranks?|npus?|cards?)?(?![a-z0-9])"
)
_ROW = re.compile(r"\s*(\d{1,15})\s*\|\s*(\d{1,12}(?:\.\d*)?)\s*\|[^|]*(?:\|\s*(\w+))?")


def mode_from_logs(paths: Sequence[Path], topology: Topology, base: Mode | None = None) -> Mode:
    """Fits a mode to all the measurements in some logs. What they lack stays as in `base`."""
    measurements = [row for path in paths for row in read_hccl_test(path)]
    if len(measurements) > MAX_MEASUREMENTS:
        raise ShardingError(
            f"The logs hold {len(measurements):,} measurements, and the limit is "
            f"{MAX_MEASUREMENTS}. Run hccl_test over fewer sizes, as -f 2 does."
        )
    runs = ", ".join(dict.fromkeys(f"{x.kind} on {x.ranks} ranks" for x in measurements))
    basis = f"fitted to your {len(measurements)} hccl_test measurements, of {runs}"
    return replace(fit_mode("hccl_test", measurements, topology, base), basis=basis)


def read_hccl_test(path: Path) -> list[Measurement]:
    """Returns the rows of every run in a log."""
    name = path.stem.lower()
    named = re.search(_KIND, name)
    kind = _kind(named[0]) if named else None
    counts = _RANKS_IN_NAME.findall(name)
    ranks = int(counts[0]) if len(counts) == 1 else 0
    measurements = []
    command = ""
    for number, line in enumerate(read_text(path, ShardingError, MAX_FILE_MIB).splitlines(), 1):
        if row := _ROW.match(line):
            _check_row(f"{path}:{number}", kind, ranks, row)
            assert kind
            measurements.append(Measurement(kind, ranks, int(row[1]), float(row[2])))
            continue
        command = f"{command[-_LONGEST_COMMAND:]} {line}"
        if not line.rstrip().endswith("\\"):
            kind, ranks = _read_command(command) or (kind, ranks)
            command = ""
    if not measurements:
        raise ShardingError(
            f"{path} has no rows like `8192 | 43.70 | 0.187 | success`.",
            fix="Give what hccl_test printed.",
        )
    return measurements


def _read_command(command: str) -> tuple[Kind | None, int] | None:
    """mpirun's -n, before the program's name, is the ranks. The program's own is its iterations."""
    programs = [found for found in _PROGRAM.finditer(command) if found[1] != "hccl"]
    if not programs:
        return None
    program = programs[-1]
    ranks = _RANKS.search(command, 0, program.start()) or _RANKS_ON_A_SERVER.search(command)
    return (_kind(program[1]), int(ranks[1])) if ranks else None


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
