"""The selftest and calibrate commands, which are the first to run on a card."""

import json
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from ascend_xla_backend.calibration import result as calibration
from ascend_xla_backend.calibration.measuring import measure_rows
from ascend_xla_backend.calibration.suite import SETS, rows_of_set
from ascend_xla_backend.chip import Chip, find_chip
from ascend_xla_backend.cli.arguments import require_distinct
from ascend_xla_backend.cli.timing import AsJson, Force
from ascend_xla_backend.errors import AscendError, DeviceError
from ascend_xla_backend.files import new_file, new_folder, require_new
from ascend_xla_backend.runtime.acl.cann import find_cann
from ascend_xla_backend.runtime.acl.runtime import acl_runtime
from ascend_xla_backend.selftest.finding import Outcome
from ascend_xla_backend.selftest.ladder import LADDER, choose
from ascend_xla_backend.selftest.report import REPORT, tally, write_report
from ascend_xla_backend.selftest.runner import Limits, Result, climb
from ascend_xla_backend.validation.rows import Row, format_rows, read_rows

MAX_SECONDS = 86400


def selftest(
    rungs: Annotated[
        list[str] | None, typer.Argument(help="The rungs to run; else all. See --list.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help="A rung to leave out. Repeat it.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the report; else one named by the time.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, max=10_000, help="Runs of each rung.")] = 5,
    timeout: Annotated[float, typer.Option(help="Seconds for each wait on the card.")] = 30,
    build_timeout: Annotated[float, typer.Option(help="Seconds for each build.")] = 600,
    show: Annotated[bool, typer.Option("--list", help="List the rungs, and run none.")] = False,
) -> None:
    """Run a ladder of kernels on the card, compare each with the emulator, and write a report.

    It exits with 1 if a rung fails, or if one that was named could not run.
    """
    if show:
        print(*(f"{rung.name:14}{rung.tries}" for rung in LADDER), sep="\n")
        return
    for option, seconds in (("--timeout", timeout), ("--build-timeout", build_timeout)):
        if not 0 < seconds <= MAX_SECONDS:
            fix = f"Give a number of seconds above 0, and at most {MAX_SECONDS:,}."
            raise AscendError(f"{option} is {seconds:g}.", fix=fix)
    chosen = choose(_names(rungs), _names(skip))
    cann = find_cann()
    limits = Limits(runs, timeout, build_timeout)
    out = out or Path(f"selftest-{datetime.now():%Y%m%d-%H%M%S}")
    results: list[Result] = []
    with new_folder(out) as staged:
        try:
            for result in climb(chosen, limits):
                results.append(result)
                finding = result.finding
                line = f"{result.rung.name:14}{finding.outcome:17}{finding.summary}"
                print(f"{line} {finding.advice}".rstrip(), flush=True)
        except KeyboardInterrupt:
            print("Interrupted. Writing the report so far.", file=sys.stderr)
        write_report(staged, results, cann, limits, unfinished=len(chosen) - len(results))
    print(f"\n{tally(results)} The report is {out / REPORT}")
    required = [x for x in results if rungs or x.finding.outcome != Outcome.SKIPPED]
    if len(results) < len(chosen) or any(x.finding.outcome != Outcome.PASSED for x in required):
        raise typer.Exit(1)


def calibrate(
    out: Annotated[Path, typer.Option(help="The chip file to write.")] = Path("calibrated.toml"),
    rows: Annotated[
        Path | None, typer.Option(help="Where to write the measured rows; else beside --out.")
    ] = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option("--from", help="Fit rows that were saved, and use no card. Repeat it."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Time only some sets: {', '.join(SETS)}.")
    ] = None,
    chip: Annotated[
        str | None, typer.Option(help="A .toml file to start from; else the card's shipped chip.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=10_000, help="Runs of each kernel.")] = 20,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Time a set of kernels on the card, and fit a chip file that --chip takes to those times."""
    if out.suffix.lower() != ".toml":
        raise AscendError(f"--out is {out}.", fix="A chip file's name must end in .toml.")
    if saved and (rows or only):
        raise AscendError("--from times nothing.", fix="Leave out --rows and --only.")
    sets = _names(only) or list(SETS)
    if unknown := set(sets) - SETS.keys():
        fix = f"Choose from {', '.join(SETS)}."
        raise AscendError(f"There is no set of kernels {min(unknown)!r:.40}.", fix=fix)
    require_new(out, overwrite=force)
    start = find_chip(chip) if chip else None
    if saved:
        measured = [row for path in saved for row in read_rows(path)]
    else:
        rows = rows or out.with_suffix(".csv")
        require_distinct(out=out, rows=rows)
        require_new(rows, overwrite=force)
        start = acl_runtime().chip_for(start)
        measured = _measure([x for x in SETS if x in sets], start, repeats, rows, force)

    print(f"Fitting the timing model to {len(measured)} rows.", file=sys.stderr, flush=True)
    found = calibration.calibrate(measured, start)
    with new_file(out, overwrite=force) as staged:
        staged.write_text(calibration.format_chip_file(found), encoding="utf-8")
    if as_json:
        print(json.dumps(calibration.calibration_data(found), indent=1))
    else:
        print(f"{calibration.format_calibration(found)}\n\nWrote {out}, which --chip takes.")


def _measure(sets: Sequence[str], chip: Chip, repeats: int, path: Path, force: bool) -> list[Row]:
    """Times some sets of kernels and saves their rows, even if it is cut short."""
    planned = [row for name in sets for row in rows_of_set(name, chip)]
    measured: list[Row] = []
    stop: BaseException | None = None
    with new_file(path, overwrite=force) as staged:
        print(f"Building {len(planned)} kernels for the {chip.base}.", file=sys.stderr, flush=True)
        try:
            for row in measure_rows(planned, chip, repeats):
                measured.append(row)
                label = f"{len(measured):4}/{len(planned)} {row.id:15}{row.kernel:16}"
                time = f"{row.time_us:12,.2f} us measured" if row.time_us else f"{'no time':>15}"
                print(label + time, file=sys.stderr, flush=True)
        except (DeviceError, KeyboardInterrupt) as error:
            if not measured:
                raise
            stop = error
        staged.write_text(format_rows(measured), encoding="utf-8")
    if stop is None:
        print(f"Wrote the rows to {path}.", file=sys.stderr)
        return measured
    raise AscendError(
        f"The timing stopped after {measured[-1].id}. {str(stop) or 'It was interrupted.'}",
        fix=f"The {len(measured)} rows so far are in {path}. Time other sets with --only, and fit "
        "the files together with --from.",
    )


def _names(options: list[str] | None) -> list[str]:
    """Returns the names in some options, each of which may list several with commas."""
    return [name for option in options or () for name in option.replace(",", " ").split()]
