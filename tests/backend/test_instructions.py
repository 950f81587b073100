"""The instruction table is the one source for the native opcodes and the costs."""

import re

import generate_opcodes
import pytest

from ascend_xla_backend.chip import VECTOR_OPERATIONS
from ascend_xla_backend.program.instructions import DEFINITIONS
from ascend_xla_backend.timing.expansion import _RULES
from tests.support import ROOT

NATIVE = ROOT / "ascend_xla_backend/runtime/emulator/native"


def test_the_native_opcodes_are_those_of_the_table():
    is_current = generate_opcodes.HEADER.read_text() == generate_opcodes.header()
    assert is_current, "Run `python -m scripts.generate_opcodes`, and build again."


def test_the_emulator_has_a_case_for_every_opcode_on_tiles():
    cases = re.findall(r"case Opcode::k(\w+):", (NATIVE / "execute.cc").read_text())
    opcodes = {x.opcode for x in DEFINITIONS.values() if x.name != "GETVALUE"}
    assert {case.upper() for case in cases} == {name.replace("_", "") for name in opcodes}


@pytest.mark.parametrize("definition", DEFINITIONS.values(), ids=DEFINITIONS)
def test_an_instruction_on_the_vector_unit_has_a_cost_in_the_chips_file(definition):
    work = definition.work
    assert bool(work) == any(form.pipe == "V" for form in definition.forms)
    assert not work or (work.operation in VECTOR_OPERATIONS and work.expansion in _RULES)
