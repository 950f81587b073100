"""Keeps compiled Programs and Executables on disk, as their text, between runs.

A file that is missing, damaged or impossible to write costs only the time to compile again.
"""

import gzip
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import jax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import new_file
from ascend_xla_backend.graph.whole.fingerprint import digest
from ascend_xla_backend.kernel.frontend.interpreter import user_rules
from ascend_xla_backend.version import backend_version
from ling_common.cache import cache_folder

MAX_CACHE_BYTES = 2**30
_SUFFIX = ".txt.gz"

_Compiled = TypeVar("_Compiled")


def load(key: str, parse: Callable[[str], _Compiled]) -> _Compiled | None:
    """Returns what was saved under a key by this version of the compiler, if anything was."""
    if path := _path(key):
        with suppress(OSError, EOFError, zlib.error, AscendError):
            compiled = parse(gzip.decompress(path.read_bytes()).decode())
            with suppress(OSError):
                path.touch()
            return compiled
    return None


def save(key: str, compiled: object) -> None:
    if path := _path(key):
        with suppress(OSError, AscendError):
            _trim(path.parent)
            with new_file(path, overwrite=True) as staged:
                staged.write_bytes(gzip.compress(str(compiled).encode(), compresslevel=1))


def _path(key: str) -> Path | None:
    """A rule that the user has registered is code that no key can hold, so nothing is kept then."""
    if user_rules() or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    chosen = jax.config.values["jax_compilation_cache_dir"]
    folder = Path(chosen) if chosen and "://" not in chosen else cache_folder()
    return folder and folder / "ascend" / (digest([backend_version(), key]) + _SUFFIX)


@cache
def _trim(folder: Path) -> None:
    """Removes the least recently used files beyond the limit, once in a process."""
    files = [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
