"""Calls a library that ling-jax exported, on torch_npu tensors. It needs only PyTorch and CANN.

    import ascend_torch

    rms_norm = ascend_torch.load()["rms_norm"]
    y = rms_norm(x, scale)

A call queues its kernels on PyTorch's current stream and returns at once. Its results and workspace
come from PyTorch's allocator. Only the first call on a device waits, to upload the constants, so
make one before you capture a graph. There is no derivative.
"""

import ctypes
import fcntl
import hashlib
import math
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

VERSION = 1  # of ascend_library.h
CONDITION_TIMEOUT_MS = 60_000
BUILD_TIMEOUT_S = 1800

_DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u32": torch.uint32,
    "u16": torch.uint16,
    "u8": torch.uint8,
}
_SOURCES = ("Makefile", "*.mk", "*.h", "*.cpp", "*.txt", "constants.bin", "kernels/*.h")
_CHIPS = ("Ascend910B", "Ascend910_93")  # the A2 and the A3
_ROW_MAJOR_FORMATS = (0, 1, 2, 27, 30, 35, 47)  # ACL's NCHW, NHWC, ND, NDHWC, NCDHW, NC and NCL


class LibraryError(RuntimeError):
    """The library cannot be built or loaded, or does not suit a device. Nothing was launched."""


class LaunchError(RuntimeError):
    """CANN refused a launch. Earlier kernels of the same call may have been queued."""


class AscendArray(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("dimensions", c_uint32),
        ("shape", POINTER(c_int64)),
        ("bytes", c_uint64),
        ("is_read", c_uint32),
        ("is_written", c_uint32),
    )


class AscendFunction(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("array_count", c_uint32),
        ("arrays", POINTER(AscendArray)),
        ("result_count", c_uint32),
        ("results", POINTER(c_uint32)),
        ("workspace_bytes", c_uint64),
        ("reads_conditions", c_uint32),
    )


class AscendLibrary(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("chip", c_char_p),
        ("cube_cores", c_uint32),
        ("ranks", c_uint32),
        ("function_count", c_uint32),
        ("functions", POINTER(AscendFunction)),
        ("grouping_count", c_uint32),
        ("groupings", c_void_p),
        ("constant_bytes", c_uint64),
        ("constants", c_void_p),
    )


class AscendCall(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("arrays", POINTER(c_void_p)),
        ("constants", c_void_p),
        ("workspace", c_void_p),
        ("rank", c_uint32),
        ("communicators", POINTER(c_void_p)),
        ("timeout_ms", c_int32),
    )


class Npu:
    """All that a library needs from torch_npu."""

    def check(self, device: torch.device, chip: str, cube_cores: int) -> None:
        """Refuses a device that cannot run a library for this chip."""
        if device.type != "npu":
            raise LibraryError(f"The tensors are on {device}. Move them to an NPU.")
        found = torch.npu.get_device_properties(device)
        if not found.name.startswith(_CHIPS) or found.cube_core_num < cube_cores:
            raise LibraryError(
                f"The library needs an A2 or A3 with {cube_cores} cube cores, such as the {chip}, "
                f"but {device} is an {found.name} with {found.cube_core_num}. Export it again."
            )

    def is_row_major(self, tensor: torch.Tensor) -> bool:
        """A tensor in one of ACL's blocked formats also calls itself contiguous."""
        return torch.ops.npu.get_npu_format(tensor) in _ROW_MAJOR_FORMATS

    @contextmanager
    def launching(self, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[c_void_p, list[int]]]:
        """Makes the tensors' device current, and yields its stream and their addresses."""
        with torch.npu.device(tensors[0].device):
            # Fetching the handle empties torch_npu's own queue, so its earlier work comes first.
            yield torch.npu.current_stream()._as_parameter_, [x.data_ptr() for x in tensors]


class ArrayType(NamedTuple):
    """The type and shape that one of a function's arrays was compiled for."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def is_type_of(self, tensor: torch.Tensor) -> bool:
        """A boolean is stored as a byte."""
        return (torch.int8 if tensor.dtype == torch.bool else tensor.dtype) == self.dtype


class Library:
    """A shared library with the interface of ascend_library.h. Index it by a function's name."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._native = ctypes.CDLL(str(Path(path).resolve()))
            self._native.ascend_library.restype = POINTER(AscendLibrary)
        except (OSError, AttributeError) as error:
            raise LibraryError(f"Cannot load {path}: {error}. Source CANN's set_env.sh.") from None
        self._native.ascend_launch.argtypes = c_uint32, POINTER(AscendCall)
        self._native.ascend_last_error.restype = c_char_p
        self._table = table = self._native.ascend_library().contents
        if table.version != VERSION:
            raise LibraryError(
                f"{path} has version {table.version} of the interface, and this wrapper has "
                f"{VERSION}. Use the ascend_torch.py that was exported with it."
            )
        if table.ranks != 1:
            raise LibraryError(f"{path} is for {table.ranks} ranks, and this wrapper runs one.")
        self.npu = Npu()
        self._constants: dict[torch.device, torch.Tensor] = {}
        functions = [Function(self, n, table.functions[n]) for n in range(table.function_count)]
        self.functions = {function.name: function for function in functions}

    def __getitem__(self, name: str) -> "Function":
        if name not in self.functions:
            raise KeyError(f"The library has no {name}. It has {', '.join(self.functions)}.")
        return self.functions[name]

    def prepare(self, device: torch.device) -> torch.Tensor:
        """Checks a device and uploads the constants, the first time. Returns its copy of them."""
        if device not in self._constants:
            table = self._table
            self.npu.check(device, table.chip.decode(), table.cube_cores)
            on_host = torch.empty(table.constant_bytes, dtype=torch.uint8, device="cpu")
            ctypes.memmove(on_host.data_ptr(), table.constants, table.constant_bytes)
            self._constants[device] = on_host.to(device)
        return self._constants[device]

    def queue(self, function: "Function", arrays: Sequence[torch.Tensor]) -> None:
        """Launches a function on arrays that it has checked."""
        device = arrays[0].device
        # The allocator aligns to 512 bytes, and reuses memory only for later work on this stream.
        workspace = torch.empty(function.workspace_bytes, dtype=torch.uint8, device=device)
        with self.npu.launching([self.prepare(device), workspace, *arrays]) as (stream, addresses):
            constants, scratch, *pointers = addresses
            table = (c_void_p * len(pointers))(*pointers)
            call = AscendCall(stream, table, constants, scratch, 0, None, CONDITION_TIMEOUT_MS)
            if status := self._native.ascend_launch(function.number, call):
                raise LaunchError(
                    f"Launching {function.name} failed with code {status}: "
                    f"{self._native.ascend_last_error().decode()}. CANN's log has the details."
                )


class Function:
    """One of a library's functions. `arrays` lists its arguments, and then its new results."""

    def __init__(self, library: Library, number: int, row: AscendFunction) -> None:
        arrays = row.arrays[: row.array_count]
        self.name: str = row.name.decode()
        self.number = number
        self.workspace_bytes: int = row.workspace_bytes
        self.arrays = [
            ArrayType(_DTYPES[x.dtype.decode()], tuple(x.shape[: x.dimensions])) for x in arrays
        ]
        self.argument_count = sum(bool(x.is_read) for x in arrays)
        self._results: list[int] = row.results[: row.result_count]
        self._library = library

    def __call__(self, *arguments: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """Returns its result, or a tuple of several. A donated argument may be overwritten."""
        self._check(arguments, self.argument_count)
        for number, (tensor, wanted) in enumerate(zip(arguments, self.arrays, strict=False)):
            if tuple(tensor.shape) != wanted.shape:
                raise ValueError(self._mismatch(number, tensor))
        device = arguments[0].device if arguments else torch.device("npu")
        new = self.arrays[self.argument_count :]
        arrays = [*arguments, *(torch.empty(x.shape, dtype=x.dtype, device=device) for x in new)]
        self._library.queue(self, arrays)
        results = tuple(arrays[number] for number in self._results)
        return results[0] if len(results) == 1 else results

    def launch_within(self, *arrays: torch.Tensor) -> None:
        """Launches on all the arrays, results included, which may be smaller than compiled for.

        It is for a function whose own arguments tell it how much to touch. Nothing checks those.
        """
        self._check(arrays, len(self.arrays))
        for number, (tensor, wanted) in enumerate(zip(arrays, self.arrays, strict=True)):
            if tensor.numel() > math.prod(wanted.shape):
                raise ValueError(self._mismatch(number, tensor))
        self._library.queue(self, arrays)

    def _check(self, tensors: Sequence[torch.Tensor], count: int) -> None:
        if len(tensors) != count:
            raise TypeError(f"{self.name} takes {count} tensors, but was given {len(tensors)}.")
        for number, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"Argument {number} of {self.name} is not a tensor.")
            if tensor.device != tensors[0].device:
                raise ValueError(
                    f"Argument {number} of {self.name} is on {tensor.device}, and the first is on "
                    f"{tensors[0].device}. Move them to one device."
                )
            self._library.prepare(tensor.device)
            if not self.arrays[number].is_type_of(tensor):
                raise ValueError(self._mismatch(number, tensor))
            if not (tensor.is_contiguous() and self._library.npu.is_row_major(tensor)):
                raise ValueError(
                    f"Argument {number} of {self.name} is not dense and row-major. "
                    "Pass `.contiguous()` of it, in the ND format."
                )

    def _mismatch(self, number: int, tensor: torch.Tensor) -> str:
        return (
            f"Argument {number} of {self.name} is {ArrayType(tensor.dtype, tuple(tensor.shape))}, "
            f"but it was compiled for {self.arrays[number]}."
        )


def load(folder: str | os.PathLike[str] = Path(__file__).parent) -> Library:
    """Opens the library in an exported folder, which by default is this file's own.

    If `make library` has not been run there, it is built with CANN, once, into the user's cache.
    """
    built = next(Path(folder).glob("lib*.so"), None)
    try:
        return Library(built or _build(Path(folder)))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LibraryError(f"Cannot build the library in {folder}: {error}.") from None


def _build(folder: Path) -> Path:
    """Returns the cached library of these sources and this CANN. Of many workers, one builds it."""
    if not (folder / "library.mk").is_file():
        raise LibraryError(f"{folder} holds no exported library.")
    cann = _find_cann()
    sources = {
        path.relative_to(folder): path.read_bytes()
        for pattern in _SOURCES
        for path in sorted(folder.glob(pattern))
    }
    digest = hashlib.sha256(repr((cann, sources)).encode()).hexdigest()[:32]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ling-jax", "torch")
    cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    cache.mkdir(exist_ok=True)
    library = cache / f"{digest}.so"
    with (cache / f"{digest}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            with TemporaryDirectory(dir=cache) as scratch:
                for name, contents in sources.items():
                    Path(scratch, name).parent.mkdir(exist_ok=True)
                    Path(scratch, name).write_bytes(contents)
                _make(Path(scratch), cann, folder).rename(library)
    return library


def _find_cann() -> Path:
    named = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    cann = Path(named or "/usr/local/Ascend/ascend-toolkit/latest").resolve()
    if not shutil.which(cann / "bin" / "bisheng"):
        raise LibraryError(
            f"The library is not built yet, and CANN's compiler is not in {cann}/bin. "
            "Source CANN's set_env.sh, or set ASCEND_HOME_PATH."
        )
    return cann


def _make(scratch: Path, cann: Path, origin: Path) -> Path:
    made = subprocess.run(
        ["make", "--silent", "library"],
        cwd=scratch,
        env={**os.environ, "ASCEND_HOME_PATH": str(cann)},
        capture_output=True,
        errors="replace",
        timeout=BUILD_TIMEOUT_S,
    )
    if made.returncode:
        raise LibraryError(
            f"The library did not build. To see why, run `make library` in {origin}. "
            f"It ended with:\n{made.stderr[-2000:]}"
        )
    return next(scratch.glob("lib*.so"))
