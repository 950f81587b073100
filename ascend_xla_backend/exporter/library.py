"""Writes the sources of a shared library, and the Makefile that builds it."""

import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporter.functions import functions_header
from ascend_xla_backend.exporter.interface import ConstantPool, groupings_of
from ascend_xla_backend.exporter.kernel import entry_point, kernel_header
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.steps import Buffer, BufferRole, Launch

# Without CANN, kernels are compiled in parts of about this many lines. They share the cost of
# Huawei's headers, and g++ takes about 2 GiB for a part.
PART_LINES = 8000

_TEMPLATES = Path(__file__).with_name("templates")


def write_library(folder: Path, name: str, functions: Mapping[str, Executable] | Program) -> None:
    """Writes a library's sources into an existing folder. `make library` there builds libNAME.so.

    It checks nothing. The functions must be for the same chip and number of ranks.
    """
    if isinstance(functions, Program):
        texts = {"program.txt": str(functions), "kernel.h": kernel_header(functions)}
        parts = 1
        functions = {functions.name: as_executable(functions)}
    else:
        texts = {f"{key}.executable.txt": str(x) for key, x in functions.items()}
        headers = {
            f"kernels/{entry}.h": kernel_header(program)
            for entry, program in kernels_of(functions.values()).items()
        }
        in_parts = _in_parts(headers)
        parts = len(in_parts)
        texts |= {**headers, "kernel.h": _including(in_parts)}
    _require_one_library(name, functions)
    pool = ConstantPool()
    texts["functions.h"] = functions_header(functions, pool)
    texts["library.mk"] = _make_variables(name, functions, parts)

    for template in filter(Path.is_file, _TEMPLATES.iterdir()):
        shutil.copyfile(template, folder / template.name)
    for path, text in texts.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    (folder / "constants.bin").write_bytes(pool.data)


def as_executable(program: Program) -> Executable:
    """Returns an Executable of one launch, whose arguments are a Program's operands."""
    buffers = {}
    for tensor in program.operands + program.results:
        role: BufferRole = "result" if tensor in program.results else "argument"
        if tensor in program.operands and tensor in program.results:
            role = "donated"
        buffers[tensor] = Buffer(tensor.name, role, tensor.dtype, tensor.shape)
    operands = tuple(buffers[tensor] for tensor in program.operands)
    results = tuple(buffers[tensor] for tensor in program.results)
    launch = Launch(program, operands, results)
    return Executable(program.name, program.chip, 1, operands, results, (launch,))


def kernels_of(executables: Iterable[Executable]) -> dict[str, Program]:
    """Returns each distinct kernel of some functions, by its entry point."""
    return {entry_point(program): program for x in executables for program in x.programs}


def _require_one_library(name: str, functions: Mapping[str, Executable]) -> None:
    for each in (name, *functions):
        if not re.fullmatch(r"\w+", each, re.ASCII):
            raise AscendError(f"{each!r} cannot name C++ code.", fix="Use letters, digits and '_'.")
    if len({(x.chip.base, x.ranks) for x in functions.values()}) != 1:
        raise AscendError("A library's functions must be for one chip and one number of ranks.")


def _in_parts(headers: Mapping[str, str]) -> list[list[str]]:
    """Deals out the kernels' files, the longest first, so that the parts are about equal."""
    lengths = {path: text.count("\n") for path, text in headers.items()}
    parts: list[list[str]] = [[] for _ in range(sum(lengths.values()) // PART_LINES + 1)]
    for path in sorted(lengths, key=lengths.__getitem__, reverse=True):
        min(parts, key=lambda part: sum(map(lengths.__getitem__, part))).append(path)
    return list(filter(None, parts)) or [[]]


def _including(parts: list[list[str]]) -> str:
    lines = ["// Every kernel, or else those of one PART.", "#pragma once", ""]
    lines.append('#include "support.h"')
    for number, paths in enumerate(parts):
        includes = (f'#include "{path}"' for path in paths)
        lines += ["", f"#if !defined(PART) || PART == {number}", *includes, "#endif"]
    return "\n".join([*lines, ""])


def _make_variables(name: str, functions: Mapping[str, Executable], parts: int) -> str:
    first = next(iter(functions.values()))
    lines = [
        "# What the Makefile needs to know of this library.",
        f"NAME = {name}",
        f"SOC = Ascend{first.chip.base}",
        f"PARTS = {' '.join(map(str, range(parts)))}",
    ]
    if groupings_of(functions.values()):
        lines += ["COLLECTIVES = -DWITH_COLLECTIVES", "HCCL = -lhccl"]
    return "\n".join([*lines, ""])
