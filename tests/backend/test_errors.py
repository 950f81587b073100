"""No behaviour depends on an error's wording."""

import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.errors import EmulatorFault
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.runtime.emulator.launch import faults_as_errors
from tests.backend.support import as_kernel, normal

OVERRUN = """
format 1
program overrun
chip 910B3
groups 1
operand at i32[1]
operand x f32[1,8]
result y f32[1,8]
workspace 0
cube:
vector:
  s0 = load @at[0 i32 1x1/1]
  TLOAD UB[0 f32 1x8/8], @x[s0 f32 1x8/8]
constants 0:
end
"""


@pytest.mark.parametrize(
    ("problem", "fix"), [("One. Two.", "Three. Four."), ("See a. b. c.", "Use `x`.")]
)
def test_a_gate_keeps_the_problem_and_the_fix_apart_whatever_they_say(problem, fix):
    data = GateError.of(ascend.AscendError(problem, fix=fix), "compile").as_data("construct")
    assert (data["message"], data["fix"]) == (problem, fix)


def test_a_gate_takes_no_sentence_of_a_problem_for_its_fix():
    data = GateError.of(ascend.AscendError("One. Two."), "compile").as_data("construct")
    assert data["message"] == "One. Two." and "Two" not in data["fix"]


def test_the_frontend_keeps_a_rules_fix_as_it_adds_the_primitive_and_the_line():
    with pytest.raises(ascend.AscendError) as raised:
        ascend.compile(as_kernel(lambda x: x.at[0].apply(jnp.exp)), normal(8, 8))
    assert raised.value.problem.startswith("`scatter`") and raised.value.source
    assert raised.value.fix == "Use `x.at[i].set(f(x[i]))`."


def test_only_the_emulators_own_faults_are_taken_for_them():
    with pytest.raises(EmulatorFault, match=r"^program text:13: in overrun on the 910B3, TLOAD"):
        ascend.run(ascend.parse(OVERRUN), np.array([64], np.int32), normal(1, 8))
    with pytest.raises(ValueError) as raised, faults_as_errors():
        raise ValueError("INVALID_ARGUMENT: a buffer on the wrong device")
    assert not isinstance(raised.value, ascend.AscendError)
