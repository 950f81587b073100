"""The inspect, check and export commands."""

import json
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import typer

import ascend_xla_backend as ascend
from ascend_xla_backend.calls import recording, trace_calls
from ascend_xla_backend.checker.check import steering_operands
from ascend_xla_backend.chip import DEFAULT_CHIP, find_chip
from ascend_xla_backend.cli.arguments import ArraySpec, load_function, parse_keywords
from ascend_xla_backend.cli.buffer_map import format_buffer_map
from ascend_xla_backend.cli.kernel_text import format_kernel
from ascend_xla_backend.compiler import compile_call, kernel_passes, lower_call
from ascend_xla_backend.errors import AscendError, EmulatorFault, Source
from ascend_xla_backend.files import new_folder, read_text

_T = TypeVar("_T")
PASSES = list(kernel_passes(find_chip(DEFAULT_CHIP)))

app = typer.Typer(
    help="Inspect, check and export Pallas kernels for Huawei Ascend.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Target = Annotated[
    str, typer.Argument(help="file.py:function, module:function, or a program's text file.")
]
Arrays = Annotated[
    list[str] | None,
    typer.Argument(help="Its arguments: f32[64,128], f32[8]=-5..0, i32[3]=4,0,2 or a .npy file."),
]
ChipOption = Annotated[
    str | None, typer.Option(help="A chip's name or .toml file; else the 910B3.")
]
Keywords = Annotated[
    list[str] | None, typer.Option("--set", help="A keyword argument, NAME=VALUE.")
]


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
) -> None:
    """Print each kernel's Program, its IR after a pass, or its buffer map. Nothing is run."""
    if after is not None and (after not in PASSES or buffers or _is_text(target)):
        raise AscendError(
            f"--after takes a function, no --buffers, and one of {', '.join(PASSES)}."
        )
    if _is_text(target):
        programs = [_read_program(target, chip, keywords)]
    else:
        shapes = [ArraySpec.parse(text).type for text in arrays or ()]
        with _blaming_the_function(target):
            calls = trace_calls(load_function(target), shapes, parse_keywords(keywords or []), chip)
        if after:
            print(
                *(format_kernel(lower_call(*call, after)) for call in _some(calls, target)),
                sep="\n",
                end="",
            )
            return
        programs = [compile_call(*call) for call in _some(calls, target)]
    print(*map(format_buffer_map if buffers else str, programs), sep="\n", end="")


@app.command()
def check(
    target: Target,
    arrays: Arrays = None,
    chip: ChipOption = None,
    keywords: Keywords = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the diagnostics as JSON.")] = False,
) -> None:
    """Check each kernel that the function launches on these arguments. An error exits with 1."""
    found = [
        (program, ascend.check(program, operands))
        for program, operands in _launches(target, arrays, chip, keywords)
    ]
    if as_json:
        print(
            json.dumps(
                [_as_json(program.name, x) for program, each in found for x in each], indent=1
            )
        )
    for program, diagnostics in () if as_json else found:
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
    """Write PTO C++, a launcher, a Makefile and test vectors: a folder for each launch."""
    with new_folder(out) as staged:
        launches = _launches(target, arrays, chip, keywords)
        names = [
            f"{n}_{program.name}" * (len(launches) > 1)
            for n, (program, _) in enumerate(launches, 1)
        ]
        for name, (program, operands) in zip(names, launches, strict=True):
            ascend.export(program, staged / name, operands)
    for name, (program, _) in zip(names, launches, strict=True):
        print(f"Exported {program.name} for the {program.chip.name} to {out / name}")


def _is_text(target: str) -> bool:
    return ":" not in target and not target.endswith(".py")


def _read_program(target: str, chip: str | None, keywords: list[str] | None) -> ascend.Program:
    if chip or keywords:
        raise AscendError("--chip and --set are for functions. A program's text names its chip.")
    return ascend.parse(read_text(Path(target)), target)


def _launches(
    target: str, arrays: list[str] | None, chip: str | None, keywords: list[str] | None
) -> list[tuple[ascend.Program, Sequence[Any] | None]]:
    """Each launch that differs in its Program, or in the scalars that steer it."""
    random = np.random.default_rng(0)
    arguments = [ArraySpec.parse(text).array(random) for text in arrays or ()]
    if _is_text(target):
        return [(_read_program(target, chip, keywords), arguments or None)]
    calls: list[ascend.Call] = []
    try:
        with _blaming_the_function(target), recording(calls, chip):
            function = partial(load_function(target), **parse_keywords(keywords or []))
            jax.block_until_ready(function(*map(jnp.asarray, arguments)))
    except EmulatorFault:  # the checker says more about it, unless it depends on the data
        found = (x for call in calls for x in ascend.check(call.program, call.operands))
        if not any(x.severity == "error" for x in found):
            raise
    distinct: dict[object, ascend.Call] = {}
    for call in _some(calls, target):
        steering = map(call.program.operands.index, steering_operands(call.program))
        distinct.setdefault(
            (str(call.program), *(call.operands[n].tobytes() for n in steering)), call
        )
    return [(call.program, call.operands) for call in distinct.values()]


def _some(calls: list[_T], target: str) -> list[_T]:
    if not calls:
        raise AscendError(f"{target} makes no pallas_call on these arguments.")
    return calls


@contextmanager
def _blaming_the_function(target: str) -> Iterator[None]:
    """Reports an exception from the user's code in one line, at the innermost line of theirs."""
    try:
        yield
    except AscendError:
        raise
    except Exception as error:
        libraries = (sys.prefix, sys.base_prefix, str(Path(ascend.__file__).parent), "<")
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        source = Source(own[-1].filename, own[-1].lineno or 0) if own else None
        raise AscendError(f"{target} raised {type(error).__name__}: {error}", source) from None


def _as_json(kernel: str, diagnostic: ascend.Diagnostic) -> dict[str, Any]:
    source = diagnostic.source
    place = {"file": source and source.file, "line": source and source.line}
    fields = {key: value for key, value in asdict(diagnostic).items() if key != "source"}
    return {"kernel": kernel, **fields, **place}
