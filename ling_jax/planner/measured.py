"""Compares the modelled times of collectives with published measurements."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ascend_xla_backend.validation.rows import MEASURED
from ling_jax.planner.report import table
from sharding import find_topology
from sharding.cost import Collective, Kind, collective_us

# The C4 rows give a rate and no size. It is taken as the whole buffer over the time, at this size.
C4_BYTES = 2**28
FITTED = {
    "a2 server efficiency": ("m097", "m098", "m099", "m100"),
    "a3 all_to_all_us": ("m094", "m096"),
}
_BYTES = {"int8": 1, "fp16": 2, "bf16": 2}


@dataclass(frozen=True)
class Comparison:
    """One measured collective, beside the figure that the model of the links gives for it."""

    id: str
    schedule: str
    kernel: str
    ranks: int
    measured: float
    modelled: float
    unit: str
    fitted: str | None  # the constant that was fitted to this row

    @property
    def error(self) -> float:
        """The relative error of the modelled figure."""
        return self.modelled / self.measured - 1


def compare_collectives() -> list[Comparison]:
    """Models every collective in the table of measurements."""
    with MEASURED.open(encoding="utf-8", newline="") as file:
        rows = [x for x in csv.DictReader(file) if x["schedule"].startswith(("C1", "C3", "C4"))]
    return list(map(_compare, rows))


def format_comparisons(comparisons: list[Comparison]) -> str:
    """Returns the table that `plan --measured` prints."""
    rows = [["row", "", "collective", "ranks", "measured", "modelled", "error", "fitted to it"]]
    for x in comparisons:
        figures = (f"{figure:,.1f} {x.unit}" for figure in (x.measured, x.modelled))
        names = x.id, x.schedule, x.kernel, str(x.ranks)
        rows.append([*names, *figures, f"{x.error:+.0%}", x.fitted or "nothing"])
    assumption = (
        f"C4 states no size or definition. It is modelled as {C4_BYTES >> 20} MiB over its time."
    )
    return "\n".join([*table(rows, "<<<>>>><"), assumption])


def _compare(row: Mapping[str, str]) -> Comparison:
    """Models one row. C1 is an all-reduce, C3 an expert dispatch or combine, and C4 a rate."""
    sizes = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", row["shape"])}
    schedule = row["schedule"][:2]
    ranks = sizes["ranks"]

    def time_us(kind: Kind, size: int, machine: str) -> float:
        collective = Collective(kind, (tuple(range(ranks)),), size)
        return collective_us(collective, find_topology(machine).holding(ranks))

    if schedule == "C1":
        height, width = map(int, re.findall(r"(\d+)x(\d+)", row["shape"])[-1])  # as padded
        modelled = time_us("all-reduce", height * width * _BYTES[row["dtype"]], "a2")
    elif schedule == "C3":
        values = sizes["tokens"] * sizes["top_k"] * sizes["hidden"]
        modelled = time_us("all-to-all", values * _BYTES[row["dtype"]], "a3")
    else:
        kind: Kind = "all-gather" if "gather" in row["kernel"] else "all-reduce"
        modelled = C4_BYTES / time_us(kind, C4_BYTES, "a2") / 1000
    measured, unit = row["other_measure"].split() if schedule == "C4" else (row["time_us"], "us")
    fitted = next((name for name, ids in FITTED.items() if row["id"] in ids), None)
    return Comparison(
        row["id"], schedule, row["kernel"], ranks, float(measured), modelled, unit, fitted
    )
