import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ascend_xla_backend.cli import app
from ascend_xla_backend.operators.stages import package, tune


@pytest.fixture
def build(tmp_path, monkeypatch, capsys):
    """Runs the command in a scratch folder, with a short search and no picture."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(package, "_can_draw", lambda: False)
    monkeypatch.setattr(tune, "MAX_TRIALS", 4)

    def build(*options, request="request.toml"):
        monkeypatch.setattr(sys, "argv", ["", "build", request, "--out", "out", "--json", *options])
        with pytest.raises(SystemExit) as ending:
            app.main()
        printed = capsys.readouterr()
        outcome = json.loads(printed.out)
        assert ending.value.code == (outcome["status"] != "passed")
        unchanged = [x.split()[0] for x in printed.err.splitlines() if x.endswith("Unchanged.")]
        path = Path("out/state.json")
        state = json.loads(path.read_text()) if outcome["stages"]["specify"] != "pending" else None
        return SimpleNamespace(**outcome, unchanged=unchanged, state=state)

    return build
