"""Finds and loads the shared libraries that are built with the package."""

import ctypes
import hashlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from ling_common.errors import UserError

# Libraries are installed beside the packages, not in them, so that a checkout on the path does
# not hide them.
_FOLDER = "ascend_xla_native"
_REBUILD = "Run `pip install .` in the checkout, which needs a C++17 compiler."


def open_library(
    name: str, sources: Iterable[Path], digest: str, error: type[UserError]
) -> ctypes.CDLL:
    """Loads a native library, unless it was built from other files than `sources`.

    `digest` names the library's function that returns the digest of its sources.
    """
    spec = find_spec(_FOLDER)
    folders = (spec and spec.submodule_search_locations) or ()
    path = next((x for x in (Path(y, f"lib{name}.so") for y in folders) if x.exists()), None)
    if path is None:
        raise error(f"The native library {name} has not been built.", fix=_REBUILD)
    library = ctypes.CDLL(str(path))
    built_from = library[digest]
    built_from.restype = ctypes.c_char_p
    if built_from().decode() != _digest(sources):
        raise error(f"{path} was built from other sources than these.", fix=_REBUILD)
    return library


def _digest(sources: Iterable[Path]) -> str:
    """Hashes the files as CMakeLists.txt does: folder by folder, and in each by name."""
    files = [path for path in sources if path.suffix in (".cc", ".h")]
    folders = [path.parent for path in files]
    files.sort(key=lambda path: (folders.index(path.parent), path.name))
    digests = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)
    return hashlib.sha256(digests.encode()).hexdigest()
