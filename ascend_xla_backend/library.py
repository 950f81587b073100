"""Finds and loads the shared library that holds the emulator and the timing model."""

import ctypes
import sys
from functools import cache
from pathlib import Path

import jax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.printing import format_record
from ling_common.native import open_library

TARGET = "ascend_emulate"
_SOURCES = ("runtime/emulator/native", "program/native", "timing/native")  # as in CMakeLists.txt


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t)
def _print(header: int, header_size: int, record: int, record_size: int) -> bool:
    """Prints a line for the emulator's PRINT. Returns whether the header describes the record."""
    line = format_record(
        ctypes.string_at(header, header_size), ctypes.string_at(record, record_size)
    )
    if line is not None:
        sys.stdout.write(f"{line}\n")
    return line is not None


@cache
def load_library() -> ctypes.CDLL:
    """Loads the library of the emulator and the timing model, and registers it with XLA."""
    package = Path(__file__).parent
    sources = [path for folder in _SOURCES for path in (package / folder).iterdir()]
    library = open_library("ascend_emulator", sources, "AscendSourceDigest", AscendError)
    library.AscendLaunchCounts.restype = library.AscendSimulate.restype = ctypes.c_char_p
    library.AscendSetPrinter(_print)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.AscendEmulate), platform="cpu")
    return library
