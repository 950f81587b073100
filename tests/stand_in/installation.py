"""Builds a folder that looks like an installation of CANN."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ascend_xla_backend
from ascend_xla_backend.library import load_library

_HERE = Path(__file__).parent
_NUMBERS = Path(ascend_xla_backend.__file__).parent / "program/native/numbers.h"
_HCCL = ("communicator.cc", "collective.cc")
_FLAGS = ("-std=c++17", "-O0", "-fPIC", "-fwrapv", "-Wall", "-Wextra", "-Werror")


def install(headers, parent):
    """Returns the stand-in's home under `parent`, and builds it unless that has been done.

    `headers` is the folder of the real `acl/acl.h` and `hccl/hccl.h`.
    """
    headers = headers.resolve()
    emulator = Path(load_library()._name)
    home = parent / _digest(headers, emulator)
    parent.mkdir(parents=True, exist_ok=True)
    with (parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "bin/bisheng").exists():
            shutil.rmtree(home, ignore_errors=True)
            _lay_out_headers(home, headers)
            _build_libraries(home, emulator)
            _write_compiler(home)
    return home


def _digest(headers, emulator):
    sources = [*_HERE.glob("native/*"), *_HERE.glob("include/**/*.h*")]
    sources += [_HERE / name for name in ("bisheng.py", "embedding.py", "installation.py")]
    digest = hashlib.sha256(f"{headers} {sys.executable}".encode())
    for path in (*sorted(sources), emulator, headers / "acl/acl_rt.h"):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _lay_out_headers(home, headers):
    shutil.copytree(_HERE / "include", home / "include")
    shutil.copytree(_HERE / "include/pto", home / "stub/pto")
    for entry in headers.iterdir():
        (home / "include" / entry.name).symlink_to(entry)
    for name in ("runtime", "profiling"):
        (home / "pkg_inc" / name).mkdir(parents=True)


def _build_libraries(home, emulator):
    """Compiles each library as one translation unit, which takes a fifth of the time."""
    folder = home / "lib64"
    folder.mkdir()
    # A copy of its own keeps the stand-in's launches apart from those of the product's emulator.
    shutil.copy(emulator, folder / "libemulator.so")
    sources = sorted(_HERE.glob("native/*.cc"))
    units = {
        "runtime": [],
        "ascendcl": [path for path in sources if path.name not in _HCCL],
        "hccl": [path for path in sources if path.name in _HCCL],
    }
    includes = ("-isystem", home / "include", "-I", _NUMBERS.parent)

    def compile_unit(name):
        text = "".join(f'#include "{path}"\n' for path in units[name])
        _gxx(folder, *_FLAGS, *includes, "-c", "-xc++", "-", "-o", f"{name}.o", text=text)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_unit, units))
    for name, needs in (("runtime", ()), ("ascendcl", ("-lemulator",)), ("hccl", ("-lascendcl",))):
        options = f"-Wl,-soname,lib{name}.so,-rpath,$ORIGIN,-z,defs"
        _gxx(folder, "-shared", "-pthread", f"{name}.o", options, "-L.", *needs, f"-olib{name}.so")
        (folder / f"{name}.o").unlink()


def _gxx(folder, *arguments, text=""):
    run = subprocess.run(
        ["g++", *arguments], cwd=folder, input=text, capture_output=True, text=True
    )
    if run.returncode:
        raise RuntimeError(f"The stand-in does not build:\n{run.stderr}")


def _write_compiler(home):
    compiler = home / "bin/bisheng"
    compiler.parent.mkdir()
    compiler.write_text(f"#!{sys.executable} -IS\n{(_HERE / 'bisheng.py').read_text()}")
    compiler.chmod(0o755)
