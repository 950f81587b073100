"""Compares the planner's figures with published measurements: whole runs, and collectives."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import cast

from ascend_xla_backend.validation.rows import MEASURED
from ling_jax.planner.report import table
from ling_jax.planner.serving import predict, published_runs, publisher, recorded_samples
from ling_jax.planner.stacks import find_stack
from sharding import find_topology, parse_layout
from sharding.cost import Kind
from sharding.fitting import Measurement

COLLECTIVES = Path(__file__).with_name("data") / "collectives.csv"
# The C4 rows give a rate and no size. It is taken as the whole buffer over the time, at this size.
C4_BYTES = 2**28
METRIC_NAMES = {"ttft_ms": "first token", "tpot_ms": "time per token"}
_FITTED_TO_DEEPEP = ("m094", "m096")
_BYTES = {"int8": 1, "fp16": 2, "bf16": 2}


@dataclass(frozen=True)
class Comparison:
    """One published figure, beside the planner's. The names are the keys of the JSON.

    Attributes:
        schedule: Its group: a stack, a topology's mode, or one of the timing model's groups.
        kernel: What was timed: a collective, or the first token or the time per token of a run.
        fitted: What was fitted to this row, if anything was.
    """

    id: str
    schedule: str
    kernel: str
    ranks: int
    measured: float
    modelled: float
    unit: str
    fitted: str | None
    case: str
    source: str

    @property
    def error(self) -> float:
        """The relative error of the modelled figure."""
        return self.modelled / self.measured - 1

    @property
    def is_whole_run(self) -> bool:
        return self.kernel in METRIC_NAMES.values()


@dataclass(frozen=True)
class PublishedCollective:
    id: str
    topology: str
    mode: str
    measurement: Measurement
    source: str


def compare_all() -> list[Comparison]:
    return [*compare_kernel_rows(), *compare_collectives(), *compare_runs()]


def compare_runs() -> list[Comparison]:
    """Plans every published end-to-end run."""
    samples = recorded_samples()
    rows = []
    for run in published_runs():
        case = (
            f"{run.model.partition('/')[2]} {run.weights}, {run.chip}, "
            f"{run.concurrency} x {run.prompt:,} in, {run.output:,} out"
        )
        ranks = parse_layout(run.layout).devices
        for metric, planned in predict(run, samples[run.id], find_stack(run.stack)).items():
            what = run.id, run.stack, METRIC_NAMES[metric], ranks
            figures = run.measured[metric], planned, "ms"
            rows.append(Comparison(*what, *figures, run.stack, case, run.source))
    return rows


def published_collectives() -> list[PublishedCollective]:
    def measurement(row: Mapping[str, str]) -> Measurement:
        sizes = int(row["ranks"]), int(row["bytes"])
        return Measurement(cast(Kind, row["kind"]), *sizes, float(row["time_us"]))

    return [
        PublishedCollective(x["id"], x["topology"], x["mode"], measurement(x), x["source"])
        for x in _read(COLLECTIVES)
    ]


def compare_collectives() -> list[Comparison]:
    """Models every collective that a mode was fitted to."""
    rows = []
    for row in published_collectives():
        topology = find_topology(row.topology)
        kind, ranks, size, time_us = row.measurement
        modelled = row.measurement.modelled_us(topology, topology.mode(row.mode))
        mode = f"{row.topology} {row.mode}"
        figures = time_us, modelled, "us"
        rows.append(
            Comparison(row.id, mode, kind, ranks, *figures, mode, f"{size:,} B", row.source)
        )
    return rows


def compare_kernel_rows() -> list[Comparison]:
    """Models the collectives among the timing model's own rows."""
    rows = (x for x in _read(MEASURED) if x["schedule"].startswith(("C1", "C3", "C4")))
    return list(map(_compare_kernel_row, rows))


def median_errors(
    rows: Sequence[Comparison], group: Callable[[Comparison], str]
) -> dict[str, tuple[int, float]]:
    """Returns the count and the median absolute error of each group."""
    errors = defaultdict(list)
    for row in rows:
        errors[group(row)].append(abs(row.error))
    return {name: (len(own), median(own)) for name, own in errors.items()}


def comparisons_data(rows: Sequence[Comparison]) -> list[dict[str, object]]:
    """Returns the list that `plan --measured --json` prints."""
    return [asdict(row) | {"error": row.error} for row in rows]


def format_comparisons(rows: Sequence[Comparison]) -> str:
    """Returns the text that `plan --measured` prints."""
    runs = [row for row in rows if row.is_whole_run]
    fitted = [row for row in rows if row.id.startswith("c")]
    others = [row for row in rows if row.id.startswith("m")]
    sections = _runs(runs), _by_source(fitted), _kernel_rows(others)
    return "\n\n".join("\n".join(section) for section in sections)


def _runs(runs: Sequence[Comparison]) -> Iterator[str]:
    lines = [["row", "stack", "run", "ranks", "of", "measured", "modelled", "error"]]
    lines += ([x.id, x.schedule, x.case, str(x.ranks), x.kernel, *_figures(x)] for x in runs)
    yield from table(lines, "<<<><>>>")
    for name, (count, error) in median_errors(runs, lambda row: row.kernel).items():
        yield f"The median error of the {name} is {error:.1%}, over {count} rows."
    yield "The stacks were fitted to these rows. A plan states the error on sources left out."


def _by_source(rows: Sequence[Comparison]) -> Iterator[str]:
    lines = [["collectives measured by", "rows", "median error"]]
    for source, (count, error) in median_errors(rows, lambda row: publisher(row.source)).items():
        lines.append([source, str(count), f"{error:.1%}"])
    yield from table(lines, "<>>")
    yield "Each source has modes of its own, which were fitted to it. --json lists every row."


def _kernel_rows(rows: Sequence[Comparison]) -> Iterator[str]:
    lines = [["row", "", "collective", "ranks", "measured", "modelled", "error", "fitted to it"]]
    for x in rows:
        lines.append(
            [x.id, x.schedule, x.kernel, str(x.ranks), *_figures(x), x.fitted or "nothing"]
        )
    yield from table(lines, "<<<>>>><")
    yield f"C4 states no size or definition. It is modelled as {C4_BYTES >> 20} MiB over its time."


def _figures(row: Comparison) -> list[str]:
    return [*(f"{x:,.1f} {row.unit}" for x in (row.measured, row.modelled)), f"{row.error:+.0%}"]


def _read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _compare_kernel_row(row: Mapping[str, str]) -> Comparison:
    """Models one row. C1 is an all-reduce, C3 an expert dispatch or combine, and C4 a rate."""
    sizes = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", row["shape"])}
    schedule = row["schedule"][:2]
    ranks = sizes["ranks"]

    def time_us(kind: Kind, size: int, machine: str, mode: str = "default") -> float:
        topology = find_topology(machine)
        return Measurement(kind, ranks, size, 0).modelled_us(topology, topology.mode(mode))

    if schedule == "C1":
        height, width = map(int, re.findall(r"(\d+)x(\d+)", row["shape"])[-1])  # as padded
        modelled = time_us("all-reduce", height * width * _BYTES[row["dtype"]], "a2")
    elif schedule == "C3":
        values = sizes["tokens"] * sizes["top_k"] * sizes["hidden"]
        modelled = time_us("all-to-all", values * _BYTES[row["dtype"]], "a3", "deepep")
    else:
        kind: Kind = "all-gather" if "gather" in row["kernel"] else "all-reduce"
        modelled = C4_BYTES / time_us(kind, C4_BYTES, "a2") / 1000
    measured, unit = row["other_measure"].split() if schedule == "C4" else (row["time_us"], "us")
    fitted = "a3 deepep" if row["id"] in _FITTED_TO_DEEPEP else None
    what = row["id"], schedule, row["kernel"], ranks
    return Comparison(*what, float(measured), modelled, unit, fitted, row["shape"], row["source"])
