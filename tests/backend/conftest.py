import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ascend_xla_backend.cli import app

KERNELS = """\
import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

def pick(index, table, scale=1):
    def kernel(index_ref, table_ref, o_ref):
        o_ref[...] = table_ref[...] * scale
    row = pl.BlockSpec((1, 8), lambda i, index: (index[0], 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (1,), [row], pl.BlockSpec((1, 8)))
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 8), "f"), grid_spec=spec)(index, table)

def twice(index, table):
    return pick(index, table) + pick(index, table, 2) + pick(index, table)

def broken(x):
    return x.nothing

def onwards(index, table):
    return pick(index, table) + pick(index + 1, table)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command of the backend in a scratch folder, where k.py holds some kernels."""
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text(KERNELS)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["ascend", *command.split()])
        with pytest.raises(SystemExit) as ending:
            app.main()
        return SimpleNamespace(out=capsys.readouterr().out, error=ending.value.code)

    return run
