"""The command line, and its inspect, check and export commands."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import ascend_xla_backend as ascend
from ascend_xla_backend.calls import trace_calls
from ascend_xla_backend.cli import card, timing
from ascend_xla_backend.cli.arguments import ArraySpec, parse_keywords
from ascend_xla_backend.cli.buffer_map import format_arena, format_buffer_map
from ascend_xla_backend.cli.build import build
from ascend_xla_backend.cli.coverage import coverage
from ascend_xla_backend.cli.targets import (
    Arrays,
    ChipOption,
    Keywords,
    Target,
    at_least_one,
    distinct,
    executable_of,
    function_of,
    is_text,
    read_program,
    run_launches,
)
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json, new_folder
from ascend_xla_backend.kernel.compiler import PASS_NAMES, RELEASED_NAMES, compile_call, lower_call
from ascend_xla_backend.kernel.ir.printer import format_kernel
from ascend_xla_backend.program.executable_text import format_steps
from ascend_xla_backend.runtime.emulator.comparison import (
    compare_with_interpreter,
    poisoned_results,
)
from ascend_xla_backend.user_code import blaming_the_function

PASSES = list(PASS_NAMES)

app = typer.Typer(
    help="Inspect, check, time, tune and export kernels and functions for Huawei Ascend.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    try:
        app()
    except AscendError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory. Use smaller shapes.")


@app.command()
def inspect(
    target: Target,
    arrays: Arrays = None,
    chip: ChipOption = None,
    keywords: Keywords = None,
    after: Annotated[
        str | None, typer.Option(help=f"Print the IR after a pass: {', '.join(PASSES)}.")
    ] = None,
    buffers: Annotated[bool, typer.Option("--buffers", help="Print the buffer map.")] = False,
    steps: Annotated[
        bool, typer.Option("--steps", help="Print just an Executable's steps.")
    ] = False,
) -> None:
    """Print each kernel's Program, its IR after a pass, or its buffer map. Nothing is run.

    For an ascend.jit function, print its whole Executable, or where its temporaries lie.
    """
    after = after and RELEASED_NAMES.get(after, after)
    if after is not None and (after not in PASSES or buffers or is_text(target)):
        raise AscendError(
            f"--after takes a function, no --buffers, and one of {', '.join(PASSES)}."
        )
    function = function_of(target)
    if whole := executable_of(target, function, arrays, chip, keywords):
        if after:
            raise AscendError("--after shows one kernel's IR.", fix="Give it a plain function.")
        view = format_arena if buffers else format_steps if steps else str
        print(view(whole[0]), end="")
        return
    if steps:
        raise AscendError("--steps is for an Executable.", fix="Wrap the function in ascend.jit.")
    if not function:
        programs = [read_program(target, chip, keywords)]
    else:
        shapes = [ArraySpec.parse(text).type for text in arrays or ()]
        with blaming_the_function(target):
            calls = trace_calls(function, shapes, parse_keywords(keywords or []), chip)
        if after:
            print(
                *(format_kernel(lower_call(*call, after)) for call in at_least_one(calls, target)),
                sep="\n",
                end="",
            )
            return
        programs = [compile_call(*call) for call in at_least_one(calls, target)]
    print(*map(format_buffer_map if buffers else str, programs), sep="\n", end="")


@app.command()
def check(
    target: Target,
    arrays: Arrays = None,
    chip: ChipOption = None,
    keywords: Keywords = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the diagnostics as JSON.")] = False,
) -> None:
    """Check each kernel that the function launches on these arguments. An error exits with 1.

    A safe kernel's results on the emulator are also compared with those of Pallas's interpreter.
    """
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a kernel may print
        found = _findings(target, arrays, chip, keywords)
    if as_json:
        records = [_as_json(program.name, x) for program, each in found for x in each]
        print(json.dumps(records, indent=1))
    else:
        for program, diagnostics in found:
            verdict = f"{program.name} is safe on the {program.chip.name}."
            print("\n".join(map(str, diagnostics)) or verdict)
    if any(x.severity == "error" for _, diagnostics in found for x in diagnostics):
        raise typer.Exit(1)


@app.command()
def export(
    target: Target,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    arrays: Arrays = None,
    chip: ChipOption = None,
    keywords: Keywords = None,
) -> None:
    """Write a library's PTO C++, a Makefile and test vectors: a folder for each launch.

    An ascend.jit function, or an Executable's text, is one library.
    """
    function = function_of(target)
    if whole := executable_of(target, function, arrays, chip, keywords):
        executable, known = whole
        ascend.export(executable, out, known)
        print(f"Exported {executable.name} for the {executable.chip.name} to {out}")
        return
    with new_folder(out) as staged:
        launches = distinct(run_launches(target, function, arrays, chip, keywords))
        numbered = [f"{n}_{program.name}" for n, (program, _) in enumerate(launches, 1)]
        names = numbered if len(launches) > 1 else [""]
        for name, (program, operands) in zip(names, launches, strict=True):
            ascend.export(program, staged / name, operands)
    for name, (program, _) in zip(names, launches, strict=True):
        print(f"Exported {program.name} for the {program.chip.name} to {out / name}")


_TIMING = timing.profile, timing.tune, timing.validate
for command in (*_TIMING, coverage, build, card.selftest, card.calibrate):
    app.command()(command)


def _findings(
    target: str, arrays: list[str] | None, chip: str | None, keywords: list[str] | None
) -> list[tuple[ascend.Program | ascend.Executable, list[ascend.Diagnostic]]]:
    function = function_of(target)
    if whole := executable_of(target, function, arrays, chip, keywords):
        return [(whole[0], ascend.check(*whole))]
    launches = distinct(run_launches(target, function, arrays, chip, keywords))
    return [(program, _diagnose(program, operands)) for program, operands in launches]


def _diagnose(
    program: ascend.Program, operands: Sequence[np.ndarray] | None
) -> list[ascend.Diagnostic]:
    diagnostics = ascend.check(program, operands)
    if program.interpret is None or any(x.severity == "error" for x in diagnostics):
        return diagnostics
    operands = operands or ()
    results = poisoned_results(program, operands)
    return [*diagnostics, *compare_with_interpreter(program, operands, results)]


def _as_json(kernel: str, diagnostic: ascend.Diagnostic) -> dict[str, Json]:
    source = diagnostic.source
    place = {"file": source.file if source else None, "line": source.line if source else None}
    fields = {key: value for key, value in asdict(diagnostic).items() if key != "source"}
    return {"kernel": kernel, **fields, **place}
