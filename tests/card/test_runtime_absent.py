"""What `device="npu"` says when it cannot be used at all. No stand-in is needed."""

import sys

import jax.numpy as jnp
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.runtime.acl import cann, card
from ling_jax import LLM, LingError
from ling_jax.cli import app

NO_CANN = r"CANN, .* was not found\. Install .* or set ASCEND_HOME_PATH"


@pytest.fixture(autouse=True)
def no_cann(monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)
    monkeypatch.setattr(cann, "USUAL_FOLDERS", ())
    monkeypatch.setattr(card, "_PROCESS", card._Process())


def test_nothing_falls_back_to_the_emulator():
    x = jnp.ones(8)
    for attempt in (
        lambda: ascend.jit(jnp.exp, device="npu")(x),
        lambda: ascend.device_put(x, "npu"),
        ascend.on_device("npu").__enter__,
    ):
        with pytest.raises(ascend.DeviceError, match=NO_CANN):
            attempt()
    with pytest.raises(LingError, match=NO_CANN):
        LLM("a folder that is never opened", device="npu")


@pytest.mark.parametrize("command", [["generate", "Hello"], ["serve", "--port", "0"]])
def test_a_command_ends_with_the_message_alone(monkeypatch, command):
    monkeypatch.setattr(sys, "argv", ["ling-jax", *command, "--device", "npu"])
    with pytest.raises(SystemExit, match=f"^error: {NO_CANN}"):
        app.main()


def test_a_wrong_device_or_backend_is_refused_before_the_checkpoint_is_read():
    with pytest.raises(ascend.AscendError, match=r"no device 'gpu'\. Choose `emulator`, or `npu`"):
        ascend.jit(jnp.exp, device="gpu")
    with pytest.raises(LingError, match=r"no device 'npu:0'\. Choose emulator, or npu"):
        LLM("missing", "ascend", device="npu:0")
    with pytest.raises(LingError, match="npu is for the ascend backend, not xla"):
        LLM("missing", "xla", device="npu")


def test_cann_is_found_by_either_variable_or_in_a_usual_folder(monkeypatch, tmp_path):
    for name in ("usual", "toolkit", "home"):
        (tmp_path / name / "lib64").mkdir(parents=True)
        (tmp_path / name / "lib64/libascendcl.so").write_text("not a library")
    monkeypatch.setattr(cann, "USUAL_FOLDERS", ("~nobody here/Ascend", tmp_path / "usual"))
    assert cann.find_cann().home.name == "usual"
    monkeypatch.setenv("ASCEND_TOOLKIT_HOME", str(tmp_path / "toolkit"))
    assert cann.find_cann().home.name == "toolkit"
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "home"))
    assert cann.find_cann().home.name == "home"
    with pytest.raises(ascend.DeviceError, match=r"libascendcl.so cannot be loaded: .*set_env"):
        ascend.card_memory()

    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    with pytest.raises(ascend.DeviceError, match=r"CANN is not in .*which ASCEND_HOME_PATH names"):
        cann.find_cann()


@pytest.mark.parametrize("setting", ["TIMEOUT=soon", "TIMEOUT=nan", "BUILD_TIMEOUT=0", "GRAPHS=no"])
def test_a_bad_setting_is_named(monkeypatch, setting):
    variable, value = f"ASCEND_NPU_{setting}".split("=")
    monkeypatch.setenv(variable, value)
    with pytest.raises(ascend.DeviceError, match=f"{variable} is '{value}'"):
        ascend.card_memory()
