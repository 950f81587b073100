"""Loads an exported library, and calls it through the C interface of `ascend_library.h`."""

import ctypes
from collections.abc import Sequence
from ctypes import (
    POINTER,
    Structure,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

import numpy as np

from ascend_xla_backend.errors import DeviceError
from ascend_xla_backend.runtime.acl.binding import CallFailed, recent_message

ASCEND_LIBRARY_VERSION = 1

Groups = tuple[tuple[int, ...], ...]  # a division of all the ranks


class AscendArray(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("dimensions", c_uint32),
        ("shape", POINTER(c_int64)),
        ("bytes", c_uint64),
        ("is_read", c_uint32),
        ("is_written", c_uint32),
    )


class AscendFunction(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("array_count", c_uint32),
        ("arrays", POINTER(AscendArray)),
        ("result_count", c_uint32),
        ("results", POINTER(c_uint32)),
        ("workspace_bytes", c_uint64),
        ("reads_conditions", c_uint32),
    )


class AscendGrouping(Structure):
    _fields_ = (("group_size", c_uint32), ("ranks", POINTER(c_uint32)))


class AscendLibrary(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("chip", c_char_p),
        ("cube_cores", c_uint32),
        ("ranks", c_uint32),
        ("function_count", c_uint32),
        ("functions", POINTER(AscendFunction)),
        ("grouping_count", c_uint32),
        ("groupings", POINTER(AscendGrouping)),
        ("constant_bytes", c_uint64),
        ("constants", c_void_p),
    )


class AscendCall(Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("arrays", POINTER(c_void_p)),
        ("constants", c_void_p),
        ("workspace", c_void_p),
        ("rank", c_uint32),
        ("communicators", POINTER(c_void_p)),
        ("timeout_ms", c_int32),
    )


# The type of each function's result, and then those of its arguments.
ENTRY_POINTS: dict[str, tuple[type, ...]] = {
    "ascend_library": (POINTER(AscendLibrary),),
    "ascend_launch": (c_int, c_uint32, POINTER(AscendCall)),
    "ascend_last_error": (c_char_p,),
}


class Library:
    """An exported library. It needs no device until it is launched, on its caller's stream."""

    def __init__(self, path: Path) -> None:
        try:
            self._shared = ctypes.CDLL(str(path))
            self._call = {
                name: ctypes.CFUNCTYPE(*types)((name, self._shared))
                for name, types in ENTRY_POINTS.items()
            }
        except (OSError, AttributeError) as error:
            raise DeviceError(
                f"{path} cannot be loaded: {error}.",
                fix="Source CANN's set_env.sh. If the file is damaged, remove it.",
            ) from None
        self.description: AscendLibrary = self._call["ascend_library"]().contents
        if self.description.version != ASCEND_LIBRARY_VERSION:
            raise DeviceError(
                f"{path} has version {self.description.version} of the C interface, and this "
                f"release reads version {ASCEND_LIBRARY_VERSION}.",
                fix="Export it again.",
            )

    @property
    def functions(self) -> list[AscendFunction]:
        return self.description.functions[: self.description.function_count]

    @property
    def constants(self) -> np.ndarray:
        """The bytes of which each device needs a copy."""
        description = self.description
        data = ctypes.string_at(description.constants or 0, description.constant_bytes)
        return np.frombuffer(data, np.uint8)

    @property
    def groupings(self) -> list[Groups]:
        """The groups of ranks that need communicators, in the order that `launch` takes."""
        description = self.description
        found = []
        for grouping in description.groupings[: description.grouping_count]:
            ranks = np.reshape(grouping.ranks[: description.ranks], (-1, grouping.group_size))
            found.append(tuple(map(tuple, ranks.tolist())))
        return found

    def launch(
        self,
        function: int,
        stream: int | None,
        arrays: Sequence[int],
        constants: int,
        workspace: int,
        *,
        rank: int = 0,
        communicators: Sequence[int | None] = (),
        timeout_ms: int,
    ) -> None:
        """Queues a function on a stream of this thread's device, or raises CallFailed."""
        call = AscendCall(
            stream=stream,
            arrays=(c_void_p * len(arrays))(*arrays),
            constants=constants,
            workspace=workspace,
            rank=rank,
            communicators=(c_void_p * len(communicators))(*communicators),
            timeout_ms=timeout_ms,
        )
        if code := self._call["ascend_launch"](function, call):
            failed = self._call["ascend_last_error"]().decode(errors="replace")
            raise CallFailed(failed, code, recent_message(self._shared))
