"""Ranks tile schedules on the timing model, beside times that were published for hardware.

python scripts/bench_tile_schedules.py --plot headline.png
python scripts/bench_tile_schedules.py --kernel kda --shape heads=4 --shape heads=32 --chip 910B2
"""

import csv
import inspect
import io
import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from flash_attention import flash_attention
from published_times import published_rows
from rich.console import Console
from rich.progress import track

from ascend_xla_backend import AscendError
from ascend_xla_backend.chip import DEFAULT_CHIP, Chip, find_chip
from ascend_xla_backend.cli.arguments import parse_keywords, parse_space, require_distinct
from ascend_xla_backend.files import new_file, require_new
from ascend_xla_backend.plotting import check_picture, new_figure, plain_label
from ascend_xla_backend.tuning.journal import Journal
from ascend_xla_backend.tuning.space import Keywords, Schedule, describe, schedules_in
from ascend_xla_backend.tuning.sweep import Problem, ranked, sweep
from ascend_xla_backend.validation.predict import predict
from ling_jax.cli.app import run_command
from ling_jax.tuning.workloads import WORKLOADS, Workload

KERNELS: dict[str, Callable[..., Workload]] = {**WORKLOADS, "flash_attention": flash_attention}
HEADLINE = (
    ("kda", "heads=4", "910_9362"),
    ("kda", "heads=32", "910_9362"),
    ("kda_decode", "", "910B3"),
    ("matmul", "tokens=6144,inputs=6144,outputs=6144,dtype=float16", "910_9382"),
    ("flash_attention", "", "910B2"),
)
MAX_SIZE = 2**20
MODELLED, REBUILT, PUBLISHED = "modelled", "modelled, their schedule", "measured, as published"
COLOURS = {MODELLED: "C0", REBUILT: "C9", PUBLISHED: "C1"}


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


@dataclass(frozen=True)
class Result:
    kernel: str
    shape: str
    chip: str
    basis: str  # whether the time is modelled or measured
    rank: int | None
    schedule: str
    time_us: float | None
    roofline_us: float | None = None  # given for the fastest
    note: str = ""


def bench(
    kernel: Annotated[
        list[str] | None, typer.Option(help=f"One or more of {', '.join(KERNELS)}.")
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(help="Such as tokens=512,heads=16.")] = None,
    chip: Annotated[list[str] | None, typer.Option(help="A name or a .toml file.")] = None,
    options: Annotated[
        list[str] | None, typer.Option("--try", help="NAME=A,B,C in place of a space's own.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="Schedules in a table or a plot.")] = 6,
    form: Annotated[Format, typer.Option("--format", help="CSV and JSON hold all.")] = Format.table,
    out: Annotated[Path | None, typer.Option(help="A file, in place of standard output.")] = None,
    plot: Annotated[Path | None, typer.Option(help="A .png or .svg file.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
) -> None:
    """Sweep every combination of the kernels, shapes and chips. Each option may be repeated.

    With no kernel, it sweeps those that have published times. Nothing is verified or stored.
    """
    require_distinct(out=out, plot=plot)
    if out:
        require_new(out, overwrite=force)
    if plot:
        check_picture(plot, force)
    chosen = product(kernel, shape or [""], chip or [DEFAULT_CHIP]) if kernel else HEADLINE
    if not kernel and (shape or chip or options):
        raise AscendError("--shape, --chip and --try need a --kernel. Name one.")
    cases = [(*make_workload(name, sizes), find_chip(target)) for name, sizes, target in chosen]
    sweeps = [list(run_sweep(*case, parse_space(options or []))) for case in cases]
    text = format_results(sweeps, form, top)
    if out:
        with new_file(out, overwrite=force) as staged:
            staged.write_text(text)
    else:
        print(text, end="")
    if plot:
        draw([shown(results, top) for results in sweeps], plot, force)


def make_workload(kernel: str, sizes: str) -> tuple[Workload, Schedule]:
    """Returns a kernel's workload at these sizes, and its whole shape."""
    if kernel not in KERNELS:
        raise AscendError(f"There is no kernel {kernel!r}. Choose from {', '.join(KERNELS)}.")
    shape = {name: x.default for name, x in inspect.signature(KERNELS[kernel]).parameters.items()}
    for name, value in parse_keywords(sizes.replace(",", " ").split(), "--shape").items():
        if name not in shape:
            raise AscendError(f"{kernel} has no size `{name}`. Its shape is {describe(shape)}.")
        if name == "dtype" and value not in ("float32", "float16", "bfloat16"):
            raise AscendError(f"dtype is {value!r}. Use float32, float16 or bfloat16.")
        if name != "dtype" and not (type(value) is int and 1 <= value <= MAX_SIZE):
            raise AscendError(f"{name} is {value!r}. Give a whole number from 1 to {MAX_SIZE:,}.")
        shape[name] = value
    return KERNELS[kernel](**shape), shape


def run_sweep(
    workload: Workload, shape: Keywords, chip: Chip, options: Keywords
) -> Iterator[Result]:
    case, started = (workload.kernel, describe(shape), chip.name), time.perf_counter()
    problem = Problem(workload.function, workload.arguments, chip, {})
    schedules, console = schedules_in({**workload.space, **options}), Console(stderr=True)
    found = sweep(problem, schedules, Journal())
    if console.is_terminal:
        found = iter(track(found, workload.kernel, len(schedules), console=console, transient=True))
    trials = ranked(found)
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    summary = f"{len(trials)} schedules in {seconds:.1f} s; peak memory {peak >> 10:,} MiB"
    print(f"{workload.kernel}: {summary}", file=sys.stderr)
    if trials[0].time_us is None:
        raise AscendError(f"No schedule of {workload.kernel} works: {trials[0].reason}")

    profiles = problem.profiles(problem.trace(trials[0].schedule))
    roofline = sum(x.roofline_us for x in profiles)
    limit = max(profiles, key=lambda x: x.time_us).limit
    for rank, trial in enumerate(trials, 1):
        details = (roofline, limit) if rank == 1 else (None, trial.reason)
        place = rank if trial.time_us else None
        yield Result(*case, MODELLED, place, describe(trial.schedule), trial.time_us, *details)
    for row in published_rows(workload.kernel, shape):
        note = f"{row.device}; {row.dtype}"
        yield Result(*case, PUBLISHED, None, row.kernel, row.time_us, note=note)
        if rebuilt := predict(row).time_us:
            yield Result(*case, REBUILT, None, row.kernel, rebuilt, note=note)


def shown(results: list[Result], top: int) -> list[Result]:
    return [x for x in results if x.time_us and (x.rank or 0) <= top]


def format_results(sweeps: list[list[Result]], form: Format, top: int) -> str:
    records = [asdict(result) for results in sweeps for result in results]
    if form == Format.json:
        return json.dumps(records, indent=1) + "\n"
    if form == Format.table:
        return "\n".join("".join(f"{x}\n" for x in table(results, top)) for results in sweeps)
    text = io.StringIO()
    writer = csv.DictWriter(text, [field.name for field in fields(Result)], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def table(results: list[Result], top: int) -> Iterator[str]:
    best = results[0]
    yield f"{best.kernel} {best.shape} on the {best.chip}"
    for x in shown(results, top):
        where = "" if x.basis == MODELLED else f" ({x.note})"
        yield f"{x.rank or '':>4} {x.time_us:11,.1f} us  {x.basis:25} {x.schedule}{where}"
    if skipped := [x for x in results if x.time_us is None]:
        example = f"{skipped[0].schedule}: {skipped[0].note.splitlines()[0]}"
        yield f"     {len(skipped)} skipped, such as {example}"
    assert best.time_us and best.roofline_us
    yield f"     The best takes {best.time_us / best.roofline_us:.1f} times its roofline."
    yield f"     {best.note}"


def draw(sweeps: list[list[Result]], path: Path, force: bool) -> None:
    heights = [len(results) + 1 for results in sweeps]
    with new_figure(path, (10, 0.2 * sum(heights) + 0.6 * len(sweeps) + 0.5), force) as figure:
        panels = figure.subplots(len(sweeps), squeeze=False, height_ratios=heights)[:, 0]
        legend = {}
        for axes, results in zip(panels, sweeps, strict=True):
            best = results[0]
            for row, x in enumerate(results):
                legend[x.basis] = bars = axes.barh(row, x.time_us, color=COLOURS[x.basis])
                where = f"  {x.note.partition(';')[0]}" * (x.basis == PUBLISHED)
                axes.bar_label(bars, [f"{x.time_us:,.1f}{where}"], padding=3, fontsize=8)
            legend["roofline"] = axes.axvline(best.roofline_us, color="k", linestyle=":")
            axes.set_yticks(range(len(results)), [plain_label(x.schedule) for x in results])
            axes.set(ylim=(len(results) - 0.4, -0.6), xlim=(0, 1.45 * axes.get_xlim()[1]))
            axes.set_title(f"{best.kernel} on the {best.chip}: {best.shape}")
        panels[-1].set_xlabel("time (us)")
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))


if __name__ == "__main__":
    run_command(bench)
