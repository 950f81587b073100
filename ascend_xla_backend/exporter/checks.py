"""Writes the tables of an export's own checks: what to compare, and what controls each kernel."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ascend_xla_backend.exporter.arguments import arguments_of
from ascend_xla_backend.exporter.interface import ConstantPool, arrays_of
from ascend_xla_backend.exporter.kernel import entry_point, launcher
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.steps import Buffer

Controls = tuple[Program, Mapping[Tensor, np.ndarray]]  # a kernel, and some of its operands
RankArrays = Sequence[Sequence[np.ndarray]]  # a list of arrays for each rank


def write_vectors(
    folder: Path,
    executable: Executable,
    arguments: RankArrays,
    results: RankArrays,
    tolerances: Mapping[Buffer, float],
) -> None:
    """Writes what main.cpp runs the function on, and what it must find."""
    (folder / "vectors").mkdir(exist_ok=True)
    for suffix, buffers, arrays in (
        ("in", executable.arguments, arguments),
        ("out", executable.results, results),
    ):
        for number, buffer in enumerate(buffers):
            data = b"".join(own[number].tobytes() for own in arrays)
            (folder / "vectors" / f"{buffer.name}.{suffix}.bin").write_bytes(data)
    rows = "".join(
        f"    {{{str(x in tolerances).lower()}, {tolerances.get(x, 0):g}}},  // {x.name}\n"
        for x in arrays_of(executable)
    )
    text = f"""\
// How main.cpp compares each of the function's arrays with the emulator's.
#pragma once

#include <vector>

struct Comparison {{
  bool is_compared;
  double tolerance;
}};

const std::vector<Comparison> kComparisons = {{
{rows}}};
"""
    (folder / "arguments.h").write_text(text, encoding="utf-8")


def write_controls(folder: Path, kernels: Sequence[Controls]) -> None:
    """Writes the operands with which legality.cpp runs each kernel. The rest are zeros."""
    pool = ConstantPool()
    rows = []
    for program, given in kernels:
        arrays = []
        for tensor in arguments_of(program):
            data = given.get(tensor, tensor.data)
            size = tensor.size * (program.groups if tensor is program.workspace else 1)
            arrays.append(f"{{{size}, {-1 if data is None else pool.offset(data.tobytes())}}}")
        fields = f'"{entry_point(program)}", {launcher(program)}, {{{", ".join(arrays)}}}'
        rows.append(f"    {{{fields}}},\n")
    launchers = dict.fromkeys(launcher(program) for program, _ in kernels)
    declarations = "".join(f"Launcher {name};\n" for name in launchers)
    text = f"""\
// The kernels that legality.cpp runs.
#pragma once

#include <cstdint>
#include <vector>

using Launcher = void(void* stream, uint64_t flags, uint8_t* const* arrays);

struct ControlledArray {{
  uint64_t bytes;
  int64_t start;  // in vectors/controls.bin, or negative for zeros
}};

struct ControlledKernel {{
  const char* name;
  Launcher* launch;
  std::vector<ControlledArray> arrays;
}};

{declarations}
const std::vector<ControlledKernel> kKernels = {{
{"".join(rows)}}};
"""
    (folder / "controls.h").write_text(text, encoding="utf-8")
    (folder / "vectors").mkdir(exist_ok=True)
    (folder / "vectors" / "controls.bin").write_bytes(pool.data)
