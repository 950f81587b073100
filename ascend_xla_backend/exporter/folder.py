"""The exported folder: sources, a Makefile and test vectors."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ascend_xla_backend.checker.check import check_program
from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporter.arguments import arguments_header
from ascend_xla_backend.exporter.kernel import kernel_header
from ascend_xla_backend.files import new_folder
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import scalar_operands
from ascend_xla_backend.program.storage import to_stored
from ascend_xla_backend.runtime.emulator.comparison import (
    compare_with_interpreter,
    poisoned_results,
)

_TEMPLATES = Path(__file__).with_name("templates")
_log = logging.getLogger(__name__)


def export(
    program: Program, folder: str | os.PathLike[str], inputs: Sequence[ArrayLike] | None = None
) -> Path:
    """Writes a Program as PTO C++ into a new or empty folder.

    It refuses a Program in which the checker finds an error, or whose results on the emulator are
    not those of Pallas's interpreter. Lesser findings are logged as warnings.

    `inputs` are the test vectors' operands, such as those from `record`. By default they are
    random, except that those which control addresses or branches are as the Program holds
    them, or else zero.
    """
    if not isinstance(program, Program):
        raise AscendError(
            f"export takes a Program, not {type(program).__name__}.",
            fix="Of an Executable, export each of its `programs`.",
        )
    with new_folder(Path(folder)) as staged:
        given = _random_operands(program) if inputs is None else inputs
        operands = [np.asarray(to_stored(jnp.asarray(x))) for x in given]
        results = poisoned_results(program, operands)
        _report(program, check_program(program, operands))
        _report(program, compare_with_interpreter(program, operands, results))

        for template in _TEMPLATES.iterdir():
            shutil.copyfile(template, staged / template.name)
        texts = {
            "kernel.h": kernel_header(program),
            "arguments.h": arguments_header(program),
            "program.txt": str(program),
        }
        for name, text in texts.items():
            (staged / name).write_text(text, encoding="utf-8")
        (staged / "vectors").mkdir()
        for suffix, tensors, arrays in (
            ("in", (*program.operands, program.constants), (*operands, program.constants.data)),
            ("out", program.results, results),
        ):
            for tensor, array in zip(tensors, arrays, strict=True):
                data = np.asarray(array).tobytes()
                (staged / "vectors" / f"{tensor.name}.{suffix}.bin").write_bytes(data)
    return Path(folder)


def _report(program: Program, diagnostics: Sequence[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        if diagnostic.severity == "error":
            raise AscendError(f"{program.name} is not safe to export. {diagnostic}")
    for diagnostic in diagnostics:
        _log.warning("%s: %s", program.name, diagnostic)


def _random_operands(program: Program) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    scalars = scalar_operands(program)
    arrays = []
    values: np.ndarray
    for tensor in program.operands:
        if tensor.data is not None:
            values = tensor.data
        elif tensor.dtype in FLOATS:
            values = random.uniform(-1, 1, tensor.shape)
        else:
            values = random.integers(0, 1 if tensor in scalars else 2, tensor.shape)
        arrays.append(np.asarray(values).astype(NUMPY[tensor.dtype]))
    return arrays
