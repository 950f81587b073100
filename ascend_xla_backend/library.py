"""Finds and loads the shared library that holds the emulator and the timing model."""

import ctypes
from functools import cache
from pathlib import Path

import jax

from ascend_xla_backend.errors import AscendError
from ling_common.native import open_library

TARGET = "ascend_emulate"
_SOURCES = ("runtime/emulator/native", "program/native", "timing/native")  # as in CMakeLists.txt


@cache
def load_library() -> ctypes.CDLL:
    """Loads the library of the emulator and the timing model, and registers it with XLA."""
    package = Path(__file__).parent
    sources = [path for folder in _SOURCES for path in (package / folder).iterdir()]
    library = open_library("ascend_emulator", sources, "AscendSourceDigest", AscendError)
    library.AscendLaunchCounts.restype = library.AscendSimulate.restype = ctypes.c_char_p
    library.AscendLoad.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
    library.AscendLoad.restype = ctypes.c_void_p
    library.AscendUnload.argtypes = (ctypes.c_void_p,)
    library.AscendLaunch.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
    library.AscendLaunch.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.AscendEmulate), platform="cpu")
    return library
