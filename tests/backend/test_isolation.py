"""The backend costs nothing until it is used, and a runtime can take the emulator's place."""

import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.hook import running_on
from tests.backend.support import as_kernel
from tests.support import ROOT

FRESH_PROCESS = """
import sys
from jax._src.interpreters import mlir
from jax._src.pallas.pallas_call import pallas_call_p

def hooks():
    return pallas_call_p.impl, mlir._lowerings[pallas_call_p]

original = hooks()
import ling_jax
import ascend_xla_backend as ascend

assert ascend.current_chip() is None
loaded = [name for name in sys.modules if name.startswith("ascend_xla_backend")]
assert len(loaded) <= 10, loaded

from ascend_xla_backend import *
assert hooks() == original, "importing every public name patched JAX"
record(lambda: None)
assert all(new != old for new, old in zip(hooks(), original))
"""


def test_importing_loads_no_compiler_and_leaves_jax_alone_until_the_first_use():
    command = [sys.executable, "-c", FRESH_PROCESS]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert ended.returncode == 0, ended.stderr


def test_the_lazy_names_are_the_public_ones():
    assert set(ascend._MODULES) == set(ascend.__all__) <= set(dir(ascend))
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = ascend.nothing


def test_another_runtime_is_given_the_program_and_is_part_of_jits_key():
    programs = []

    @dataclass(frozen=True)
    class Filling:
        value: float

        def check_platforms(self, platforms):
            assert set(platforms) == {"cpu"}

        def launch(self, program, operands, result_types):
            programs.append(program)
            return [jnp.full(x.shape, self.value, x.dtype) for x in result_types]

    function = jax.jit(as_kernel(jnp.exp))
    for value in (3.0, 4.0):
        with running_on(Filling(value), find_chip("910B1")):
            assert (function(np.zeros((8, 8), "f")) == value).all()
    assert [(x.chip.name, "TEXP" in str(x)) for x in programs] == [("910B1", True)] * 2
