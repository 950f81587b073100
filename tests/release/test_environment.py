"""Each environment variable still has its effect. test_server.py covers LING_JAX_API_KEY."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import ascend_xla_backend as ascend
from tests.release.support import RELEASE, ROOT, run_json


@pytest.mark.parametrize(
    ("variable", "value", "store"),
    [
        ("ASCEND_SCHEDULES", "mine.json", "mine.json"),
        ("XDG_DATA_HOME", "data", "data/ascend_xla_backend/schedules.json"),
        ("HOME", "home", "home/.local/share/ascend_xla_backend/schedules.json"),
    ],
)
def test_the_users_schedules_are_found_where_they_were(
    variable, value, store, tmp_path, monkeypatch
):
    monkeypatch.delenv("ASCEND_SCHEDULES")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / value))
    assert ascend.tuned("layer", {"tokens": 64}, "910B3") is None
    (tmp_path / store).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(RELEASE.parent / "schedules.format1.json", tmp_path / store)
    assert ascend.tuned("layer", {"tokens": 64}, "910B3")["form"] == "staged"


def test_ascend_api_key_is_sent_to_the_endpoint(tmp_path, monkeypatch):
    keys = []

    class Refuser(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            keys.append(self.headers["Authorization"])
            self.send_error(401)

    monkeypatch.setenv("ASCEND_API_KEY", "secret")
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        run_json(f"ascend_xla_backend build 'double a vector' --out out --endpoint {url}", status=1)
    assert keys == ["Bearer secret"]


def generate(**variables):
    """Runs the cpu backend in a new process, since these variables are read once."""
    command = [sys.executable, "-m", "ling_jax.generate", "--model", RELEASE / "checkpoint"]
    command += ["--backend", "cpu", "--token-ids", "1", "--max-tokens", "1"]
    environment = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_ling_cpu_isa_is_read_and_xdg_cache_home_places_the_compile_cache(tmp_path):
    refused = generate(LING_CPU_ISA="nonsense")
    assert refused.returncode == 1 and "LING_CPU_ISA" in refused.stderr
    cache = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert generate(LING_CPU_ISA="portable", **cache).returncode == 0
    assert any((tmp_path / "ling-jax").iterdir())
