"""ACL and an exported library through bare ctypes, for tests that must not rest on the runtime."""

import ctypes
import subprocess
from ctypes import byref, c_float, c_int32, c_uint32, c_uint64, c_void_p

import numpy as np

from ascend_xla_backend.exporter.library import write_library

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3


def call(function, *arguments):
    """Returns a function's code. An array is passed by its address, and an integer in 64 bits."""

    def convert(x):
        x = x.ctypes.data if isinstance(x, np.ndarray) else x
        return c_uint64(x) if isinstance(x, int) else x

    return function(*map(convert, arguments))


class Card:
    """Makes a device the current one of this thread, with a stream. It raises if a step fails."""

    def __init__(self, stand_in, device=0):
        self.acl = stand_in.acl
        self.device = device
        self.acl.aclInit(None)
        self.select()
        self.stream = self.new("aclrtCreateStream")

    def code(self, function, *arguments):
        return call(self.acl[function], *arguments)

    def do(self, function, *arguments):
        code = self.code(function, *arguments)
        assert code == 0, f"{function} gave {code}"

    def new(self, function, *arguments):
        """Returns what a function writes through its first argument."""
        made = c_void_p()
        self.do(function, byref(made), *arguments)
        return made.value

    def select(self):
        self.do("aclrtSetDevice", self.device)

    def allocate(self, size):
        return self.new("aclrtMalloc", size, 0)

    def put(self, array):
        pointer = self.allocate(array.nbytes)
        self.do("aclrtMemcpy", pointer, array.nbytes, array, array.nbytes, TO_DEVICE)
        return pointer

    def get(self, pointer, like):
        array = np.empty_like(like)
        self.do("aclrtMemcpy", array, array.nbytes, pointer, array.nbytes, TO_HOST)
        return array

    def wait(self, limit_ms=20_000):
        """Returns the code of a synchronisation."""
        return self.code("aclrtSynchronizeStreamWithTimeout", self.stream, limit_ms)

    def time_us(self, queue_work):
        start, end = self.new("aclrtCreateEvent"), self.new("aclrtCreateEvent")
        self.do("aclrtRecordEvent", start, self.stream)
        queue_work()
        self.do("aclrtRecordEvent", end, self.stream)
        self.do("aclrtSynchronizeEventWithTimeout", end, 20_000)
        milliseconds = c_float()
        self.do("aclrtEventElapsedTime", byref(milliseconds), start, end)
        return 1000 * milliseconds.value


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("stream", "arrays", "constants", "workspace")),
        ("rank", c_uint32),
        ("communicators", c_void_p),
        ("timeout_ms", c_int32),
    )


class Kernel:
    """A Program without constants or a workspace, built in `folder` by the stand-in's compiler."""

    def __init__(self, program, folder):
        assert not program.constants.size and not program.workspace.size
        write_library(folder, "kernel", program)
        subprocess.run(["make", "-s", "-C", folder, "library"], check=True)
        self.program = program
        self.folder = folder
        self._library = ctypes.CDLL(str(folder / "libkernel.so"))

    def launch(self, card, *pointers):
        arrays = np.array(pointers, np.uintp)
        launch = _Call(card.stream, arrays.ctypes.data, timeout_ms=1000)
        assert self._library.ascend_launch(0, byref(launch)) == 0
