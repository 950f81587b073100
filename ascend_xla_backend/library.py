"""Finds and loads the shared library that holds the emulator and the timing model."""

import ctypes
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import jax

from ascend_xla_backend.errors import AscendError

TARGET = "ascend_emulate"
# The library is installed beside this package, not in it, so that a checkout on the path does
# not hide it.
_FOLDER, _FILE = "ascend_xla_native", "libascend_emulator.so"
_REBUILD = "Run `pip install .` in the checkout, which needs a C++17 compiler."


@cache
def load_library() -> ctypes.CDLL:
    spec = find_spec(_FOLDER)
    paths = (Path(folder, _FILE) for folder in (spec and spec.submodule_search_locations) or ())
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise AscendError(f"The Ascend emulator has not been built. {_REBUILD}")
    library = ctypes.CDLL(str(path))
    library.AscendSourceDigest.restype = library.AscendLaunchCounts.restype = ctypes.c_char_p
    if library.AscendSourceDigest().decode() != _source_digest():
        raise AscendError(f"{path} was built from other sources than these. {_REBUILD}")
    library.AscendSimulate.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.AscendEmulate), platform="cpu")
    return library


def _source_digest() -> str:
    """As CMakeLists.txt computes it."""
    files = sorted(
        path for path in Path(__file__).parent.glob("*/native/*") if path.suffix in (".cc", ".h")
    )
    digests = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)
    return hashlib.sha256(digests.encode()).hexdigest()
