"""The environment variables that control work on a card."""

import os
from dataclasses import dataclass

from ascend_xla_backend.errors import DeviceError

TIMEOUT = "ASCEND_NPU_TIMEOUT"
BUILD_TIMEOUT = "ASCEND_NPU_BUILD_TIMEOUT"
GRAPHS = "ASCEND_NPU_GRAPHS"
_MAX_SECONDS = 86400


@dataclass(frozen=True)
class Settings:
    timeout: float  # the seconds that one call, copy or set-up may take
    build_timeout: float  # the seconds that the compiler may take over one library
    uses_graphs: bool


def read_settings() -> Settings:
    graphs = os.environ.get(GRAPHS, "").strip() or "1"
    if graphs not in ("0", "1"):
        raise DeviceError(f"{GRAPHS} is {graphs!r:.40}.", fix="Set it to 0 or 1.")
    return Settings(_seconds(TIMEOUT, 120), _seconds(BUILD_TIMEOUT, 3600), graphs == "1")


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= _MAX_SECONDS:
        fix = f"Give a number of seconds above 0, and at most {_MAX_SECONDS:,}."
        raise DeviceError(f"{variable} is {text!r:.40}.", fix=fix)
    return seconds
