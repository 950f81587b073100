"""The profile, tune and validate commands."""

import inspect
import json
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import ascend_xla_backend as ascend
from ascend_xla_backend.calls import UnknownLaunchesError, tally
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.cli.arguments import (
    ArraySpec,
    parse_keywords,
    parse_space,
    require_distinct,
)
from ascend_xla_backend.cli.targets import (
    Arrays,
    ChipOption,
    Keywords,
    Launch,
    Target,
    executable_of,
    function_of,
    run_launches,
)
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import require_new
from ascend_xla_backend.jax_types import Function, PyTree
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.plotting import check_picture
from ascend_xla_backend.program.scalar_operands import missing_scalars
from ascend_xla_backend.runtime.selection import check_device, find_runtime
from ascend_xla_backend.target import target_chip, targeting
from ascend_xla_backend.timing.executable_report import executable_data
from ascend_xla_backend.timing.measurement import Measurement, measurement_data
from ascend_xla_backend.timing.picture import write_picture
from ascend_xla_backend.timing.report import as_data
from ascend_xla_backend.timing.trace import write_trace
from ascend_xla_backend.tuning.search import default_shape
from ascend_xla_backend.tuning.space import Plain, plain_value
from ascend_xla_backend.tuning.store import MEASURED, MODELLED
from ascend_xla_backend.tuning.sweep import Problem
from ascend_xla_backend.user_code import blaming_the_function, load_function
from ascend_xla_backend.validation import rows as tables
from ascend_xla_backend.validation.picture import write_scatter
from ascend_xla_backend.validation.predict import Prediction, errors_by_group, predict_all

_CONTROLLING = ("int32", "bool")  # the types whose values a trace takes as constants

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]
Device = Annotated[
    str, typer.Option(help="emulator, whose times are modelled, or npu, to measure on a card.")
]


def profile(
    target: Target,
    arrays: Arrays = None,
    chip: ChipOption = None,
    keywords: Keywords = None,
    trace: Annotated[Path | None, typer.Option(help="Write a .json trace for Perfetto.")] = None,
    picture: Annotated[Path | None, typer.Option(help="Draw the timeline: .png or .svg.")] = None,
    as_json: AsJson = False,
    force: Force = False,
    device: Device = "emulator",
) -> None:
    """Model the time of each launch, or of a whole ascend.jit function, and say where it goes.

    With --device npu, measure that time on a card.
    """
    check_device(device)
    if device == "npu":
        if trace or picture:
            fix = "Leave them out, or leave out --device."
            raise AscendError("--trace and --picture show the model's timeline.", fix=fix)
        with targeting(find_runtime(device).chip_for(find_chip(chip) if chip else None)):
            _measure(target, arrays, chip, keywords, as_json)
        return
    require_distinct(trace=trace, picture=picture)
    if trace:
        require_new(trace, overwrite=force)
    if picture:
        check_picture(picture, force)
    function = function_of(target)
    if whole := executable_of(target, function, arrays, chip, keywords):
        if picture:
            raise AscendError("--picture draws one kernel's pipes.", fix="Use --trace here.")
        found = ascend.profile(*whole)
        if trace:
            found.write_trace(trace, overwrite=force)
        print(json.dumps(executable_data(found), indent=1) if as_json else found)
        return
    launches = _launches(target, function, arrays, chip, keywords)
    timed = [(ascend.profile(*launch), count) for launch, count in launches]
    profiles = [x for x, _ in timed]
    if picture:
        write_picture(profiles, picture, force)
    if trace:
        write_trace(profiles, trace, force)
    if as_json:
        print(json.dumps([as_data(x) | {"launches": count} for x, count in timed], indent=1))
        return
    _print_launches(timed, MODELLED)


def _measure(
    target: str,
    arrays: list[str] | None,
    chip: str | None,
    keywords: list[str] | None,
    as_json: bool,
) -> None:
    """Prints times that are measured on the card."""
    function = function_of(target)
    if whole := executable_of(target, function, arrays, chip, keywords):
        found = ascend.profile(*whole, device="npu")
        print(json.dumps(measurement_data(found), indent=1) if as_json else found)
        return
    specs = map(ArraySpec.parse, arrays or ())
    # Only a run gives each launch the values that follow from those of a float argument.
    if any(x.values is not None and x.dtype not in _CONTROLLING for x in specs):
        launches = [(x, 1) for x in run_launches(target, function, arrays, chip, keywords)]
    else:
        launches = _launches(target, function, arrays, chip, keywords)
    timed = [(ascend.profile(*launch, device="npu"), count) for launch, count in launches]
    if as_json:
        print(json.dumps([measurement_data(x) | {"launches": n} for x, n in timed], indent=1))
    else:
        _print_launches(timed, MEASURED)


def _print_launches(timed: Sequence[tuple[ascend.Profile | Measurement, int]], timing: str) -> None:
    print(*(f"Launched {n:,} times: {x}" if n > 1 else x for x, n in timed), sep="\n\n")
    if (total := sum(count for _, count in timed)) > 1:
        print(f"\n{total:,} launches: {sum(x.time_us * n for x, n in timed):,.1f} us {timing}")


def _launches(
    target: str,
    function: Function | None,
    arrays: list[str] | None,
    chip: str | None,
    keywords: list[str] | None,
) -> list[tuple[Launch, int]]:
    """Returns each launch with its count. The function is run only if data controls them."""
    if function:
        random = np.random.default_rng(0)
        specs = map(ArraySpec.parse, arrays or ())
        arguments = [x.array(random) if x.dtype in _CONTROLLING else x.type for x in specs]
        with blaming_the_function(target), suppress(UnknownLaunchesError):
            problem = Problem(function, arguments, target_chip(chip), {})
            calls = tally(problem.trace(parse_keywords(keywords or [])))
            programs = [(compile_call(*call), count) for call, count in calls]
            if not any(missing_scalars(program) for program, _ in programs):
                return [((program, None), count) for program, count in programs]
    return [(launch, 1) for launch in run_launches(target, function, arrays, chip, keywords)]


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
    as_json: AsJson = False,
    device: Device = "emulator",
) -> None:
    """Find, verify and store a function's fastest schedule. Run it again to resume."""
    random = np.random.default_rng(0)
    space = parse_space(options)
    fixed = parse_keywords(keywords or [])
    if both := fixed.keys() & space.keys():
        raise AscendError(f"`{min(both)}` is given to both --set and --try.", fix="Drop one.")
    arguments = [ArraySpec.parse(text).array(random) for text in arrays or ()]
    with blaming_the_function(reference):
        function = load_function(reference)
        expected = function(*arguments, **_accepted(function, fixed))
    with blaming_the_function(target):
        tuning = ascend.tune(
            partial(load_function(target), **fixed),
            *arguments,
            space=space,
            reference=lambda *_: expected,
            target=chip,
            shape={name: _storable(x) for name, x in fixed.items()} | default_shape(arguments),
            tolerance=tolerance,
            store=store,
            device=device,
        )
    print(json.dumps(asdict(tuning), indent=1) if as_json else "\n".join(map(str, tuning.trials)))


def _accepted(function: Function, keywords: Mapping[str, PyTree]) -> dict[str, PyTree]:
    accepted = {}
    for name, value in keywords.items():
        with suppress(TypeError, ValueError):  # it has no such keyword, or no signature
            inspect.signature(function).bind_partial(**{name: value})
            accepted[name] = value
    return accepted


def _storable(value: PyTree) -> Plain:
    with suppress(AscendError):
        return plain_value("value", value)
    return repr(value)


def validate(
    file: Annotated[
        Path | None, typer.Argument(help="A table of measured times; else the published ones.")
    ] = None,
    picture: Annotated[Path | None, typer.Option(help="Plot modelled against measured.")] = None,
    as_json: AsJson = False,
    force: Force = False,
    chip: Annotated[
        str | None, typer.Option(help="A .toml file that extends the rows' chip, for their times.")
    ] = None,
) -> None:
    """Rebuild measured kernels as Programs, and compare the model's times with theirs."""
    if picture:
        check_picture(picture, force)
    table = tables.read_rows(file or tables.MEASURED)
    predictions = list(predict_all(table, find_chip(chip) if chip else None))
    if picture:
        write_scatter(predictions, picture, force)
    if as_json:
        rows = [{"id": x.row.id, "predicted_us": x.time_us} for x in predictions]
        print(json.dumps(rows, indent=1))
        return
    width = max([7, *(len(row.id) for row in table)])
    print(f"{'id':{width}} {'kernel':30}{'measured us':>14}{'modelled us':>14}{'error':>8}")
    print(*(_format_prediction(x, width) for x in predictions), sep="\n", end="\n\n")
    for group, errors in errors_by_group(predictions).items():
        spread = f"{statistics.median(errors):.1%} at the median, {max(errors):.1%} at worst"
        print(f"{group:8}{len(errors):3} rows, off by {spread}")


def _format_prediction(prediction: Prediction, width: int) -> str:
    row = prediction.row
    error = prediction.error
    measured = f"{row.time_us:14,.2f}" if row.time_us else " " * 14
    known = f"{row.id:{width}} {row.kernel:29} {measured}"
    if prediction.time_us is None:
        return f"{known}  {prediction.reason}"
    timed = f"{known}{prediction.time_us:14,.2f}" + ("" if error is None else f"{error:+8.1%}")
    return f"{timed}  extrapolated" if prediction.is_extrapolated else timed
