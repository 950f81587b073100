"""The exported kernel's arguments, and the table that tells the host about them."""

from math import prod

from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.emulator.comparison import rounded_types

C_TYPES = {
    "f32": "float", "f16": "half", "bf16": "bfloat16_t",
    "i32": "int32_t", "i16": "int16_t", "i8": "int8_t", "i4": "int4b_t",
    "u32": "uint32_t", "u16": "uint16_t", "u8": "uint8_t",
}  # fmt: skip
# A sum taken in another order can round the other way, by one step of the narrowest type in use.
_TOLERANCES = {"bf16": 1e-2, "f16": 2e-3, "f32": 1e-5}
_INTEGER_SHARE = 1e-3  # of results that may be off by 1, if the kernel rounds floats to integers


def arguments_of(program: Program) -> list[Tensor]:
    """Lists the kernel's arrays. An operand that is also a result appears once."""
    return [
        *dict.fromkeys(program.operands + program.results),
        program.constants,
        program.workspace,
    ]


def pointer_name(tensor: Tensor, dtype: str) -> str:
    return f"{tensor.name}_{dtype}"


def arguments_header(program: Program) -> str:
    """Returns the text of arguments.h."""
    rounded = rounded_types(program)
    tolerance = max((_TOLERANCES.get(dtype, 0) for dtype in rounded), default=0)
    share = max(tolerance, _INTEGER_SHARE) if rounded - set(FLOATS) else 0

    def row(tensor: Tensor) -> str:
        copies = program.groups if tensor is program.workspace else 1
        is_read = tensor in program.operands or tensor is program.constants
        limit = max(tolerance, _TOLERANCES[tensor.dtype]) if tensor.dtype in FLOATS else share
        flags = f"{is_read}, {tensor in program.results}".lower()
        sizes = f"{copies * prod(tensor.shape)}, {copies * tensor.size}"
        fields = f'"{tensor.name}", "{tensor.dtype}", {sizes}, {flags}, {limit}'
        return f"    {{{fields}}},  // {list(tensor.shape)}\n"

    return f"""\
// The arguments of {program.name}, in order. Arrays are row-major.
#pragma once

#include <cstddef>

struct Argument {{
  const char *name, *dtype;
  size_t elements, bytes;
  bool is_read, is_result;
  double tolerance;
}};

constexpr int kGroups = {program.groups};
constexpr Argument kArguments[] = {{
{"".join(map(row, arguments_of(program)))}}};
constexpr size_t kArgumentCount = sizeof kArguments / sizeof *kArguments;
"""
