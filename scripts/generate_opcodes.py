"""Writes the native code's opcodes from the instruction table. Run it after changing that:

python -m scripts.generate_opcodes
"""

import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.encode import JUMPS
from ascend_xla_backend.program.instructions import ALL_PIPES, DEFINITIONS, SYNCHRONISATION, WORDS
from ascend_xla_backend.program.program import BUFFERS
from ascend_xla_backend.program.scalars import SIGNATURES

HEADER = Path(__file__).parents[1] / "ascend_xla_backend/program/native/opcodes.h"


def header() -> str:
    """Returns the text of opcodes.h."""
    reading = [name for name, x in DEFINITIONS.items() if "variable" in x.forms[0].operands]
    # The opcodes of each class are consecutive, so that a test for it is a comparison.
    classes = {
        "IsJump": [*JUMPS],
        "SetsVariable": ["load", *SIGNATURES, *reading],
        "IsSynchronisation": [*SYNCHRONISATION],
        "IsTileInstruction": [
            name for name, x in DEFINITIONS.items() if name not in reading and not x.same_as
        ],
    }
    opcodes = {name: name for names in classes.values() for name in names}
    opcodes |= {name: definition.opcode for name, definition in DEFINITIONS.items()}
    words = [*ALL_PIPES, "ALL", *(word for group in WORDS.values() for word in group)]
    most_operands = max(len(form.operands) for x in DEFINITIONS.values() for form in x.forms)
    predicates = "\n".join(_predicate(name, members) for name, members in classes.items())
    return f"""\
// Generated from program/instructions.py by scripts/generate_opcodes.py. Do not edit.
// clang-format off
#pragma once

#include <string_view>
#include <utility>

namespace ascend {{

{_enumeration("Opcode", opcodes)}
{predicates}
{_enumeration("Word", {word: word for word in words})}
{_enumeration("DType", {dtype: dtype for dtype in NUMPY})}
inline constexpr int kDTypeBytes[] = {{{", ".join(str(x.itemsize) for x in NUMPY.values())}}};
inline constexpr int kPipes = {len(ALL_PIPES)};  // the first words
inline constexpr int kBuffers = {len(BUFFERS)};
inline constexpr int kMaxOperands = {most_operands};

}}  // namespace ascend
"""


def _constant(name: str) -> str:
    """Spells TMATMUL_ACC as kTmatmulAcc."""
    return "k" + "".join(part.capitalize() for part in name.split("_"))


def _enumeration(kind: str, members: Mapping[str, str]) -> str:
    """Returns an enum, and a table of the names that stand for its members."""
    constants = dict.fromkeys(map(_constant, members.values()))
    rows = (f'  {{"{name}", {kind}::{_constant(member)}}},\n' for name, member in members.items())
    return (
        f"enum class {kind} {{\n{_wrapped(constants)}\n}};\n\n"
        f"inline constexpr std::pair<std::string_view, {kind}> k{kind}Names[] = {{\n"
        f"{''.join(rows)}}};\n"
    )


def _wrapped(items: Iterable[str]) -> str:
    return textwrap.fill(", ".join(items) + ",", 100, initial_indent="  ", subsequent_indent="  ")


def _predicate(name: str, members: list[str]) -> str:
    first = _constant(members[0])
    last = _constant(members[-1])
    return (
        f"inline constexpr bool {name}(Opcode opcode) {{\n"
        f"  return Opcode::{first} <= opcode && opcode <= Opcode::{last};\n}}\n"
    )


if __name__ == "__main__":
    HEADER.write_text(header())
