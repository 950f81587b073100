"""Lowers Pallas kernels to Huawei Ascend's PTO tile instructions, and emulates them."""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.emulator.launch import launches
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.hook import compile, current_chip, emulate
from ascend_xla_backend.program.program import Program

__all__ = ["AscendError", "Chip", "Program", "compile", "current_chip", "emulate", "launches"]
