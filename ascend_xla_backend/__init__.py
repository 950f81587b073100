"""Lowers Pallas kernels to Huawei Ascend: checks, emulates and times them, and exports PTO C++."""

from ascend_xla_backend.calls import Call, compile, record
from ascend_xla_backend.checker.check import check
from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporter.folder import export
from ascend_xla_backend.graph.tiled import Tiled, tile
from ascend_xla_backend.hook import current_chip, emulate
from ascend_xla_backend.kernel.frontend.interpreter import register_rule
from ascend_xla_backend.operators.entry import load_operator
from ascend_xla_backend.program.parse import parse
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.emulator.launch import launches, run
from ascend_xla_backend.timing.profile import Profile, profile
from ascend_xla_backend.tuning.search import Tuning, tune
from ascend_xla_backend.tuning.store import tuned

__all__ = [
    "AscendError",
    "Call",
    "Chip",
    "Diagnostic",
    "Profile",
    "Program",
    "Tiled",
    "Tuning",
    "check",
    "compile",
    "current_chip",
    "emulate",
    "export",
    "launches",
    "load_operator",
    "parse",
    "profile",
    "record",
    "register_rule",
    "run",
    "tile",
    "tune",
    "tuned",
]
