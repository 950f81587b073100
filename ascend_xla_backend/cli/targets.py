"""What the commands work on: a function with its arguments, or a file of compiled text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import typer

import ascend_xla_backend as ascend
from ascend_xla_backend.calls import recording
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.cli.arguments import ArraySpec, parse_keywords
from ascend_xla_backend.errors import AscendError, EmulatorFault
from ascend_xla_backend.files import read_text
from ascend_xla_backend.jax_types import Function
from ascend_xla_backend.program.executable_parser import is_executable_text, parse_executable
from ascend_xla_backend.program.parse import parse_program
from ascend_xla_backend.program.scalar_operands import scalar_operands
from ascend_xla_backend.user_code import blaming_the_function, load_function

_T = TypeVar("_T")
Launch = tuple[ascend.Program, Sequence[np.ndarray] | None]

Target = Annotated[
    str,
    typer.Argument(
        help="file.py:function, module:function, or a file of Program or Executable text."
    ),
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


def is_text(target: str) -> bool:
    """Whether a target names a file of Program text, and not a function."""
    return ":" not in target and not target.endswith(".py")


def read_program(target: str, chip: str | None, keywords: list[str] | None) -> ascend.Program:
    if chip or keywords:
        raise AscendError("--chip and --set are for functions. A program's text names its chip.")
    return parse_program(read_text(Path(target)), target)


def function_of(target: str) -> Function | None:
    """Loads the function that a target names. A file of text has none."""
    if is_text(target):
        return None
    with blaming_the_function(target):
        return load_function(target)


def executable_of(
    target: str,
    function: Function | None,
    arrays: list[str] | None,
    chip: str | None,
    keywords: list[str] | None,
) -> tuple[ascend.Executable, list[np.ndarray | None]] | None:
    """Returns the Executable that a target is or compiles to, if any, and its known arguments."""
    specs = [ArraySpec.parse(text) for text in arrays or ()]
    if isinstance(function, ascend.Jitted):
        with blaming_the_function(target), ascend.emulate(chip or None):
            executable = function.compile(
                *(x.type for x in specs), **parse_keywords(keywords or [])
            )
        if chip and executable.chip != find_chip(chip):
            raise AscendError(f"{target} names its own target.", fix="Leave out --chip.")
    elif not function and is_executable_text(text := read_text(Path(target))):
        if chip or keywords:
            raise AscendError("--chip and --set are for functions. The text names its chip.")
        executable = parse_executable(text, target)
    else:
        return None
    random = np.random.default_rng(0)
    known = [None if x.values is None else x.array(random) for x in specs]
    return executable, known + [None] * (len(executable.arguments) - len(known))


def run_launches(
    target: str,
    function: Function | None,
    arrays: list[str] | None,
    chip: str | None,
    keywords: list[str] | None,
) -> list[Launch]:
    """Runs the function on the emulator, and gives each launch with its operands."""
    random = np.random.default_rng(0)
    arguments = [ArraySpec.parse(text).array(random) for text in arrays or ()]
    if not function:
        return [(read_program(target, chip, keywords), arguments or None)]
    calls: list[ascend.Call] = []
    try:
        with blaming_the_function(target), recording(calls, chip):
            given = parse_keywords(keywords or [])
            jax.block_until_ready(function(*map(jnp.asarray, arguments), **given))
    except EmulatorFault:  # the checker says more about it, unless it depends on the data
        found = (x for call in calls for x in ascend.check(call.program, call.operands))
        if not any(x.severity == "error" for x in found):
            raise
    return [(call.program, call.operands) for call in at_least_one(calls, target)]


def distinct(launches: list[Launch]) -> list[Launch]:
    """Keeps the launches that differ in their Program or in its scalar operands."""
    found: dict[object, Launch] = {}
    for program, operands in launches:
        scalars = scalar_operands(program)
        pairs = zip(program.operands, operands or (), strict=False)
        key = str(program), *(values.tobytes() for x, values in pairs if x in scalars)
        found.setdefault(key, (program, operands))
    return list(found.values())


def at_least_one(calls: list[_T], target: str) -> list[_T]:
    """Returns the calls, or refuses a function that makes none."""
    if not calls:
        raise AscendError(f"{target} makes no pallas_call on these arguments.")
    return calls
