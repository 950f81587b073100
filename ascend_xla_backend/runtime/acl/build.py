"""Builds libraries with CANN's compiler, and keeps them on disk between runs."""

import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ascend_xla_backend.errors import BuildError, DeviceError
from ascend_xla_backend.exporter.library import write_library
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.acl.cann import Cann, find_cann
from ascend_xla_backend.runtime.acl.settings import BUILD_TIMEOUT, read_settings
from ling_common import atomic
from ling_common.cache import cache_folder

MAX_CACHE_BYTES = 2**31
_NAME = "kernels"  # of every library while it is built, so that no user's name reaches make
_SECONDS_BETWEEN_LINES = 30
_POLL_SECONDS = 0.02


def build_library(functions: Mapping[str, Executable] | Program) -> Path:
    """Returns a shared library of these functions, which is built unless the cache holds it."""
    cann = find_cann()
    _require_tools(cann)
    name = functions.name if isinstance(functions, Program) else ", ".join(functions)
    clock = _Clock(name, read_settings().build_timeout)
    cache = _cache()
    with atomic.writing(cache, DeviceError), TemporaryDirectory(prefix="ling-jax-") as scratch:
        folder = Path(scratch)
        write_library(folder, _NAME, functions)
        library = cache / f"{_key(folder, cann)}.so"
        with _locked(library.with_suffix(".lock"), clock):
            if library.exists():
                library.touch()
                return library
            _make(folder, cann, library.with_suffix(".log"), clock)
            _trim(cache)
            with atomic.new_file(library, DeviceError, overwrite=True) as staged:
                shutil.copy(folder / f"lib{_NAME}.so", staged)
    return library


class _Clock:
    """Limits the time of a build, and says on standard error that a long one is still going."""

    def __init__(self, name: str, limit: float) -> None:
        self.name = name
        self._limit = limit
        self._started = time.monotonic()
        self._next_line = 5 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES

    def pause(self) -> None:
        time.sleep(_POLL_SECONDS)
        elapsed = time.monotonic() - self._started
        if elapsed > self._limit:
            problem = f"CANN's compiler did not finish {self.name} in {self._limit:g} s."
            raise BuildError(problem, fix=f"Raise {BUILD_TIMEOUT}, which is in seconds.")
        if elapsed > self._next_line:
            line = f"Building {self.name} with CANN's compiler: {elapsed:.0f} s so far"
            print(line, file=sys.stderr, flush=True)
            self._next_line += _SECONDS_BETWEEN_LINES


def _require_tools(cann: Cann) -> None:
    if not os.access(cann.compiler, os.X_OK):
        problem = f"The CANN in {cann.home} has no compiler, bin/bisheng."
        raise DeviceError(problem, fix="Install CANN's toolkit, and not only its runtime.")
    if not shutil.which("make"):
        raise DeviceError("Kernels are built with `make`, which was not found.", fix="Install it.")


def _cache() -> Path:
    root = cache_folder()
    if root is None:
        problem = "There is no folder in which to keep the libraries that are built for the card."
        raise DeviceError(problem, fix="Set XDG_CACHE_HOME to one that you can write to.")
    folder = root / "ascend-libraries"
    with atomic.writing(folder, DeviceError):
        folder.mkdir(exist_ok=True)
    return folder


def _key(folder: Path, cann: Cann) -> str:
    """Returns a digest of the sources and the Makefile, and of which compiler and headers."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(f"{path.relative_to(folder)} {path.stat().st_size}\n".encode())
        digest.update(path.read_bytes())
    headers = Path(_pto_include(cann), "pto")
    for path in filter(Path.is_file, (cann.compiler, *sorted(headers.rglob("*")))):
        status = path.stat()
        digest.update(repr((path.resolve(), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:32]


def _pto_include(cann: Cann) -> Path:
    """Returns the folder of the PTO headers. CANN has its own from version 9."""
    return Path(os.environ.get("PTO_INCLUDE") or cann.home / "include").absolute()


@contextmanager
def _locked(path: Path, clock: _Clock) -> Iterator[None]:
    """Waits for any other process or thread that is building the same library."""
    with path.open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                clock.pause()
        yield


def _make(folder: Path, cann: Cann, log: Path, clock: _Clock) -> None:
    """Runs the Makefile. The compiler's output stays in `log` only if that fails."""
    paths = {"ASCEND_HOME_PATH": str(cann.home), "PTO_INCLUDE": str(_pto_include(cann))}
    with log.open("wb") as output:
        make = subprocess.Popen(
            ["make", "library"],
            cwd=folder,
            env=os.environ | paths,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that the compiler can be stopped along with make
        )
    try:
        while make.poll() is None:
            clock.pause()
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(make.pid, signal.SIGKILL)
        make.wait()
        raise
    if make.returncode:
        raise _compiler_error(clock.name, log)
    log.unlink()


def _compiler_error(name: str, log: Path) -> DeviceError:
    lines = log.read_text(errors="replace").splitlines() or ["it printed nothing"]
    first = next((line for line in lines if re.search(r"\berror\b", line, re.I)), lines[-1])
    if "pto-inst.hpp" in first:
        fix = "Set PTO_INCLUDE to the folder that holds pto/pto-inst.hpp, or install CANN 9."
    else:
        fix = "Run `python -m ascend_xla_backend selftest`, and attach its report to a bug."
    problem = f"CANN's compiler could not build {name}: {first.strip():.300}. Its log is {log}."
    return BuildError(problem, fix=fix)


def _trim(cache: Path) -> None:
    """Removes the least recently used libraries and logs beyond the limit."""
    with suppress(FileNotFoundError):  # another process is doing the same
        files = [(x.stat(), x) for x in cache.iterdir() if x.suffix in (".so", ".log")]
        total = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += status.st_size
            if total > MAX_CACHE_BYTES:
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
