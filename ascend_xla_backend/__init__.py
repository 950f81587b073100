"""Compiles Pallas kernels and JAX functions for Huawei Ascend: checks, emulates and times them.

Each public name is imported when it is first used, so importing the package is cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "AscendError",
    "Call",
    "Chip",
    "DeviceArray",
    "DeviceError",
    "DeviceLost",
    "Diagnostic",
    "Executable",
    "ExecutableProfile",
    "Gap",
    "Jitted",
    "Measurement",
    "Profile",
    "Program",
    "Tiled",
    "Tuning",
    "card_memory",
    "check",
    "compile",
    "coverage",
    "current_chip",
    "device_put",
    "emulate",
    "export",
    "jit",
    "launches",
    "load_operator",
    "on_device",
    "parse",
    "profile",
    "record",
    "register_rule",
    "run",
    "tile",
    "tune",
    "tuned",
]

if TYPE_CHECKING:
    from ascend_xla_backend.calls import Call, compile, record
    from ascend_xla_backend.checker.diagnostics import Diagnostic
    from ascend_xla_backend.checking import check
    from ascend_xla_backend.chip import Chip
    from ascend_xla_backend.errors import AscendError, DeviceError, DeviceLost
    from ascend_xla_backend.exporting import export
    from ascend_xla_backend.graph.tiled import Tiled, tile
    from ascend_xla_backend.graph.whole.coverage import Gap, coverage
    from ascend_xla_backend.graph.whole.jitted import Jitted, device_put, jit
    from ascend_xla_backend.hook import emulate, on_device
    from ascend_xla_backend.kernel.frontend.interpreter import register_rule
    from ascend_xla_backend.operators.entry import load_operator
    from ascend_xla_backend.program.executable import Executable
    from ascend_xla_backend.program.executable_parser import parse
    from ascend_xla_backend.program.program import Program
    from ascend_xla_backend.runtime.arrays import DeviceArray
    from ascend_xla_backend.runtime.emulator.launch import launches
    from ascend_xla_backend.runtime.running import card_memory, run
    from ascend_xla_backend.target import current_chip
    from ascend_xla_backend.timing.api import profile
    from ascend_xla_backend.timing.executable_profile import ExecutableProfile
    from ascend_xla_backend.timing.measurement import Measurement
    from ascend_xla_backend.timing.profile import Profile
    from ascend_xla_backend.tuning.search import Tuning, tune
    from ascend_xla_backend.tuning.store import tuned
else:  # hidden from type checkers, which would otherwise accept any name
    _MODULES = {
        "AscendError": "errors",
        "Call": "calls",
        "Chip": "chip",
        "DeviceArray": "runtime.arrays",
        "DeviceError": "errors",
        "DeviceLost": "errors",
        "Diagnostic": "checker.diagnostics",
        "Executable": "program.executable",
        "ExecutableProfile": "timing.executable_profile",
        "Gap": "graph.whole.coverage",
        "Jitted": "graph.whole.jitted",
        "Measurement": "timing.measurement",
        "Profile": "timing.profile",
        "Program": "program.program",
        "Tiled": "graph.tiled",
        "Tuning": "tuning.search",
        "card_memory": "runtime.running",
        "check": "checking",
        "compile": "calls",
        "coverage": "graph.whole.coverage",
        "current_chip": "target",
        "device_put": "graph.whole.jitted",
        "emulate": "hook",
        "export": "exporting",
        "jit": "graph.whole.jitted",
        "launches": "runtime.emulator.launch",
        "load_operator": "operators.entry",
        "on_device": "hook",
        "parse": "program.executable_parser",
        "profile": "timing.api",
        "record": "calls",
        "register_rule": "kernel.frontend.interpreter",
        "run": "runtime.running",
        "tile": "graph.tiled",
        "tune": "tuning.search",
        "tuned": "tuning.store",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
