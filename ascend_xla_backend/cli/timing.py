"""The profile, tune and validate commands."""

import json
import statistics
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import DEFAULT_CHIP, find_chip
from ascend_xla_backend.cli.arguments import ArraySpec, load_function, parse_keywords, parse_space
from ascend_xla_backend.cli.targets import (
    Arrays,
    ChipOption,
    Keywords,
    Launch,
    Target,
    blaming_the_function,
    is_text,
    run_launches,
)
from ascend_xla_backend.compiler import compile_call
from ascend_xla_backend.files import require_new
from ascend_xla_backend.plotting import check_picture
from ascend_xla_backend.timing.picture import write_picture
from ascend_xla_backend.timing.report import as_data
from ascend_xla_backend.timing.steering import missing_scalars
from ascend_xla_backend.timing.trace import write_trace
from ascend_xla_backend.tuning.sweep import Problem
from ascend_xla_backend.validation.picture import write_scatter
from ascend_xla_backend.validation.predict import Prediction, errors_by_group, predict_all
from ascend_xla_backend.validation.rows import MEASURED, read_rows

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]


def profile(
    target: Target,
    arrays: Arrays = None,
    chip: ChipOption = None,
    keywords: Keywords = None,
    trace: Annotated[Path | None, typer.Option(help="Write a .json trace for Perfetto.")] = None,
    picture: Annotated[Path | None, typer.Option(help="Draw the timeline: .png or .svg.")] = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Model each launch's time, and say where it goes."""
    if trace:
        require_new(trace, force)
    if picture:
        check_picture(picture, force)
    profiles = [ascend.profile(*launch) for launch in _launches(target, arrays, chip, keywords)]
    if picture:
        write_picture(profiles, picture, force)
    if trace:
        write_trace(profiles, trace, force)
    if as_json:
        print(json.dumps([as_data(x) for x in profiles], indent=1))
        return
    print(*profiles, sep="\n\n")
    if len(profiles) > 1:
        print(f"\n{len(profiles)} launches: {sum(x.time_us for x in profiles):,.1f} us modelled")


def _launches(
    target: str, arrays: list[str] | None, chip: str | None, keywords: list[str] | None
) -> list[Launch]:
    """The function is only traced, unless it must run to give the values that steer a kernel."""
    if not is_text(target):
        random, specs = np.random.default_rng(0), map(ArraySpec.parse, arrays or ())
        arguments = [x.array(random) if x.dtype in ("int32", "bool") else x.type for x in specs]
        with blaming_the_function(target):
            problem = Problem(load_function(target), arguments, find_chip(chip or DEFAULT_CHIP), {})
            programs = [compile_call(*x) for x in problem.trace(parse_keywords(keywords or []))]
        if not any(map(missing_scalars, programs)):
            return [(program, None) for program in programs]
    return run_launches(target, arrays, chip, keywords)


def tune(
    target: Annotated[str, typer.Argument(help="file.py:function or module:function.")],
    options: Annotated[
        list[str], typer.Option("--try", help="A keyword's options, NAME=A,B,C. Repeat it.")
    ],
    reference: Annotated[str, typer.Option(help="A function that gives the right results.")],
    arrays: Arrays = None,
    chip: ChipOption = None,
    keywords: Keywords = None,
    tolerance: Annotated[float | None, typer.Option(help="For the relative error.")] = None,
    store: Annotated[Path | None, typer.Option(help="A JSON file; else the user's own.")] = None,
    as_json: Json = False,
) -> None:
    """Find, verify and store a function's fastest schedule. Run it again to resume."""
    random, space = np.random.default_rng(0), parse_space(options)
    arguments = [ArraySpec.parse(text).array(random) for text in arrays or ()]
    with blaming_the_function(reference):
        expected = load_function(reference)(*arguments)
    with blaming_the_function(target):
        tuning = ascend.tune(
            partial(load_function(target), **parse_keywords(keywords or [])),
            *arguments,
            space=space,
            reference=lambda *_: expected,
            target=chip,
            tolerance=tolerance,
            store=store,
        )
    print(json.dumps(asdict(tuning), indent=1) if as_json else "\n".join(map(str, tuning.trials)))


def validate(
    file: Annotated[
        Path | None, typer.Argument(help="A table of measured times; else the published ones.")
    ] = None,
    picture: Annotated[Path | None, typer.Option(help="Plot modelled against measured.")] = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Rebuild measured kernels as Programs, and compare the model's times with theirs."""
    if picture:
        check_picture(picture, force)
    predictions = list(predict_all(read_rows(file or MEASURED)))
    if picture:
        write_scatter(predictions, picture, force)
    if as_json:
        rows: Any = [{"id": x.row.id, "predicted_us": x.time_us} for x in predictions]
        print(json.dumps(rows, indent=1))
        return
    print(f"{'id':8}{'kernel':30}{'measured us':>14}{'modelled us':>14}{'error':>8}")
    print(*map(_format_prediction, predictions), sep="\n", end="\n\n")
    for group, errors in errors_by_group(predictions).items():
        spread = f"{statistics.median(errors):.1%} at the median, {max(errors):.1%} at worst"
        print(f"{group:8}{len(errors):3} rows, off by {spread}")


def _format_prediction(prediction: Prediction) -> str:
    row, error = prediction.row, prediction.error
    known = f"{row.id:7} {row.kernel:29} " + (f"{row.time_us:14,.2f}" if row.time_us else " " * 14)
    if prediction.time_us is None:
        return f"{known}  {prediction.reason}"
    return f"{known}{prediction.time_us:14,.2f}" + ("" if error is None else f"{error:+8.1%}")
