"""`ascend.export`: a checked library, with test vectors from the emulator.

It stands above the exporter, which only writes text, because it runs the checker and the emulator.
"""

import io
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.checking import check
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporter.checks import Controls, write_controls, write_vectors
from ascend_xla_backend.exporter.kernel import entry_point
from ascend_xla_backend.exporter.library import as_executable, kernels_of, write_library
from ascend_xla_backend.files import new_folder
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import scalar_operands
from ascend_xla_backend.program.steps import Buffer, Launch
from ascend_xla_backend.program.storage import to_stored
from ascend_xla_backend.runtime.emulator.comparison import (
    compare_with_interpreter,
    poisoned_results,
    rounded_types,
)
from ascend_xla_backend.runtime.emulator.execution import LoadedExecutable
from ascend_xla_backend.runtime.emulator.unrolling import runs_in, unroll

MAX_VECTOR_BYTES = 2**32  # of all the ranks' arguments

# A sum taken in another order can round the other way, by one step of the narrowest type in use.
_TOLERANCES = {"bf16": 1e-2, "f16": 2e-3, "f32": 1e-5}
_CHAINED_TOLERANCES = {"bf16": 3e-2, "f16": 5e-3, "f32": 1e-4}  # later kernels magnify it
_INTEGER_SHARE = 1e-3  # of results that may be off by 1, if a kernel rounds floats to integers
_log = logging.getLogger(__name__)


def export(
    program: Program | Executable, folder: str | os.PathLike[str], inputs: PyTree = None
) -> Path:
    """Writes a Program or an Executable into a new or empty folder, as a library's sources.

    It refuses one in which the checker finds an error, and a Program whose results on the emulator
    are not those of Pallas's interpreter. Lesser findings are logged as warnings.

    `inputs` are the test vectors' operands, such as those from `record`, or the arguments that
    each rank is given, with None for any of those. By default they are random, except that integers
    which may control addresses or branches are as the Program holds them, or else zero.
    """
    if not isinstance(program, Program | Executable):
        raise AscendError(
            f"export takes a Program or an Executable, not {type(program).__name__}.",
            fix="`ascend.compile` gives Programs, and a jitted function's `compile` an Executable.",
        )
    with new_folder(Path(folder)) as staged:
        if isinstance(program, Program):
            _export_program(program, staged, inputs)
        else:
            _export_executable(program, staged, inputs)
    return Path(folder)


def write_checked_library(
    folder: Path, name: str, functions: Mapping[str, tuple[Executable, PyTree]]
) -> None:
    """Checks some functions, and writes one library of them, with all that `make legality` needs.

    Each comes with one rank's arguments, as `check` takes them.
    """
    executables = {key: executable for key, (executable, _) in functions.items()}
    kernels: dict[str, Controls] = {}
    for key, (executable, arguments) in functions.items():
        _report(key, [x for x in check(executable, arguments) if x.severity != "unproved"])
        for run in runs_in(unroll(executable, arguments).items):
            if isinstance(run.step, Launch) and entry_point(run.step.program) not in kernels:
                kernels[entry_point(run.step.program)] = run.step.program, run.scalars(rank=0)
    for entry, program in kernels_of(executables.values()).items():
        kernels.setdefault(entry, (program, {}))  # in a branch that was not taken
    write_library(folder, name, executables)
    write_controls(folder, list(kernels.values()))


def tolerance_of(programs: Sequence[Program], dtype: str) -> float:
    """Returns how far a result of some launches may be from the emulator's, as main.cpp has it."""
    tolerances = _TOLERANCES if len(programs) == 1 else _CHAINED_TOLERANCES
    distinct = {id(program): program for program in programs}.values()
    rounded = {each for program in distinct for each in rounded_types(program)}
    tolerance = max((tolerances.get(each, 0) for each in rounded), default=0)
    if dtype in FLOATS:
        return max(tolerance, tolerances[dtype])
    return max(tolerance, _INTEGER_SHARE) if rounded - set(FLOATS) else 0


def _export_program(program: Program, folder: Path, inputs: PyTree) -> None:
    given = _random_operands(program) if inputs is None else inputs
    operands = [np.asarray(to_stored(jnp.asarray(x))) for x in given]
    results = poisoned_results(program, operands)
    _report(program.name, check(program, operands))
    _report(program.name, compare_with_interpreter(program, operands, results))

    executable = as_executable(program)
    values = dict(zip(program.operands, operands, strict=True))
    write_library(folder, program.name, program)
    write_vectors(folder, executable, [operands], [results], _tolerances(executable))
    write_controls(folder, [(program, {x: values[x] for x in scalar_operands(program)})])


def _export_executable(executable: Executable, folder: Path, inputs: PyTree) -> None:
    size = executable.ranks * sum(buffer.size for buffer in executable.arguments)
    if size > MAX_VECTOR_BYTES:
        raise AscendError(
            f"The test vectors of {executable.name} would take {size / 2**30:.1f} GiB, and the "
            f"limit is {MAX_VECTOR_BYTES >> 30}.",
            fix="Export a model with `python -m ling_jax.export`, and a function in pieces.",
        )
    ranks = range(executable.ranks)
    arguments = [_arguments(executable, inputs, seed=rank) for rank in ranks]
    write_checked_library(folder, executable.name, {executable.name: (executable, arguments[0])})
    copies = {rank: [x.copy() for x in arguments[rank]] for rank in ranks}  # some are overwritten
    with redirect_stdout(io.StringIO()):
        results = LoadedExecutable(executable).run(copies, shuffle=0)
    write_vectors(folder, executable, arguments, list(results.values()), _tolerances(executable))


def _tolerances(executable: Executable) -> dict[Buffer, float]:
    by_type = {x.dtype for x in executable.results}
    limits = {dtype: tolerance_of(executable.programs, dtype) for dtype in by_type}
    return {buffer: limits[buffer.dtype] for buffer in executable.results}


def _report(name: str, diagnostics: Iterable[Diagnostic]) -> None:
    diagnostics = list(diagnostics)
    for diagnostic in diagnostics:
        if diagnostic.severity == "error":
            raise AscendError(f"{name} is not safe to export. {diagnostic}")
    for diagnostic in diagnostics:
        _log.warning("%s: %s", name, diagnostic)


def _arguments(executable: Executable, inputs: PyTree, seed: int) -> list[np.ndarray]:
    """Returns one rank's arguments as they are stored. Those that are not given are random."""
    count = len(executable.arguments)
    given = [None] * count if inputs is None else jax.tree.leaves(inputs, lambda x: x is None)
    if len(given) != count:
        raise AscendError(f"{executable.name} takes {count} arrays, not {len(given)}.")
    random = np.random.default_rng(seed)
    arrays = []
    for number, (buffer, value) in enumerate(zip(executable.arguments, given, strict=True), 1):
        if value is None:
            value = _random_array(random, buffer.dtype, buffer.shape, buffer.dtype == "i32")
        x = np.asarray(to_stored(jnp.asarray(value)))
        if (x.dtype, x.shape) != (NUMPY[buffer.dtype], buffer.shape):
            raise AscendError(
                f"Input {number} must be {NUMPY[buffer.dtype]}{list(buffer.shape)}, "
                f"not {x.dtype}{list(x.shape)}.",
                fix="Give one rank's part of each array." if executable.ranks > 1 else "",
            )
        arrays.append(x)
    return arrays


def _random_operands(program: Program) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    scalars = scalar_operands(program)
    return [
        _random_array(random, x.dtype, x.shape, may_control=x in scalars)
        if x.data is None
        else np.asarray(x.data).astype(NUMPY[x.dtype])
        for x in program.operands
    ]


def _random_array(
    random: np.random.Generator, dtype: str, shape: tuple[int, ...], may_control: bool
) -> np.ndarray:
    if dtype in FLOATS:
        return np.asarray(random.uniform(-1, 1, shape)).astype(NUMPY[dtype])
    return np.asarray(random.integers(0, 1 if may_control else 2, shape)).astype(NUMPY[dtype])
