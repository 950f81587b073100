"""One device: its thread, its stream, and everything that has been allocated on it."""

import logging
import weakref
from collections.abc import Callable
from ctypes import c_float, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from ascend_xla_backend.errors import DeviceError, DeviceLost
from ascend_xla_backend.runtime.acl.binding import Binding, CallFailed, Constant
from ascend_xla_backend.runtime.acl.driver import Worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Resource:
    """Memory, an event, a graph or a communicator. It is released when nothing refers to it."""

    pointer: int


class Device:
    """Its methods, apart from `abort`, must run on its `worker`, which has ACL's context."""

    def __init__(self, acl: Binding, number: int, timeout: float) -> None:
        self.acl = acl
        self.number = number
        self.timeout_ms = max(1, round(1000 * timeout))
        self.worker = Worker(f"npu{number}")
        self.context = c_void_p()
        self.stream = c_void_p()
        self.is_aborted = False
        self._is_set = False
        self._serials = count()
        self._releases: dict[int, tuple[str, int]] = {}  # a function and its argument, by serial

    def open(self) -> None:
        self.acl.call("aclrtSetDevice", self.number)
        self._is_set = True
        self.acl.call("aclrtGetCurrentContext", self.context)
        self.acl.call("aclrtCreateStream", self.stream)

    def cube_cores(self) -> int:
        cores = c_int64()
        self.acl.call("aclrtGetDeviceInfo", self.number, Constant.ACL_DEV_ATTR_CUBE_CORE_NUM, cores)
        return cores.value

    def free_bytes(self) -> int:
        free = c_size_t()
        self.acl.call("aclrtGetMemInfo", Constant.ACL_HBM_MEM, free, c_size_t())
        return free.value

    def allocate(self, size: int) -> Resource:
        pointer = c_void_p()
        size = max(size, 1)  # ACL refuses to allocate nothing
        self.acl.call("aclrtMalloc", pointer, size, Constant.ACL_MEM_MALLOC_HUGE_FIRST)
        return self.own(pointer, "aclrtFree")

    def clear(self, memory: Resource, size: int) -> None:
        if size:
            self.acl.call("aclrtMemset", memory.pointer, size, 0, size)

    def write(self, memory: Resource, data: np.ndarray) -> None:
        assert data.flags.c_contiguous
        if size := data.nbytes:
            kind = Constant.ACL_MEMCPY_HOST_TO_DEVICE
            self.acl.call("aclrtMemcpy", memory.pointer, size, data.ctypes.data, size, kind)

    def read(self, memory: Resource, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        if size:
            kind = Constant.ACL_MEMCPY_DEVICE_TO_HOST
            self.acl.call("aclrtMemcpy", data.ctypes.data, size, memory.pointer, size, kind)
        return data

    def queue_copy(self, target: Resource, source: Resource, size: int) -> None:
        if size:
            ends = target.pointer, size, source.pointer, size
            kind = Constant.ACL_MEMCPY_DEVICE_TO_DEVICE
            self.acl.call("aclrtMemcpyAsync", *ends, kind, self.stream)

    def synchronise(self) -> None:
        if self.is_aborted:
            raise DeviceLost("The card was closed.")
        self.acl.call("aclrtSynchronizeStreamWithTimeout", self.stream, self.timeout_ms)

    def capture(self, queue_work: Callable[[], None]) -> Resource:
        """Returns a graph of what a function puts on the stream. None of that runs yet."""
        # In the global mode, other threads could not copy meanwhile.
        mode = Constant.ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL
        self.acl.call("aclmdlRICaptureBegin", self.stream, mode)
        pointer = c_void_p()
        try:
            queue_work()
        finally:
            self.acl.call("aclmdlRICaptureEnd", self.stream, pointer)
            graph = self.own(pointer, "aclmdlRIDestroy")
        return graph

    def replay(self, graph: Resource) -> None:
        self.acl.call("aclmdlRIExecuteAsync", graph.pointer, self.stream)

    def time_us(self, queue_work: Callable[[], None], delay: Callable[["Device"], None]) -> float:
        """Runs what a function puts on the stream, and returns its time by the device's clock.

        `delay` queues work that keeps the stream busy until the rest has been queued behind it.
        """
        start = self._new_event()
        end = self._new_event()
        delay(self)
        self.acl.call("aclrtRecordEvent", start.pointer, self.stream)
        queue_work()
        self.acl.call("aclrtRecordEvent", end.pointer, self.stream)
        self.synchronise()
        milliseconds = c_float()
        self.acl.call("aclrtEventElapsedTime", milliseconds, start.pointer, end.pointer)
        return 1000 * milliseconds.value

    def own(self, pointer: c_void_p, release: str) -> Resource:
        """Takes charge of something that the function named `release` gives back."""
        resource = Resource(pointer.value or 0)
        serial = next(self._serials)
        self._releases[serial] = release, resource.pointer
        finaliser = weakref.finalize(resource, self.worker.submit, partial(self._release, serial))
        finaliser.atexit = False
        return resource

    def abort(self) -> None:
        """Drops the work on the stream. Any thread may call this, as the worker may be waiting."""
        self.is_aborted = True
        if self.stream:
            self._clean_up("aclrtSetCurrentContext", self.context)
            self._clean_up("aclrtStreamAbort", self.stream)

    def close(self, resets: bool) -> None:
        """Gives everything back, the newest first, since a graph refers to what is older."""
        if self.is_aborted:
            self.abort()  # more may have been queued since
        for serial in sorted(self._releases, reverse=True):
            self._release(serial)
        if self.stream:
            self._clean_up("aclrtDestroyStreamForce", self.stream)
        if self._is_set and resets:
            self._clean_up("aclrtResetDevice", self.number)

    def _new_event(self) -> Resource:
        event = c_void_p()
        self.acl.call("aclrtCreateEventExWithFlag", event, Constant.ACL_EVENT_TIME_LINE)
        return self.own(event, "aclrtDestroyEvent")

    def _release(self, serial: int) -> None:
        if release := self._releases.pop(serial, None):
            self._clean_up(*release)

    def _clean_up(self, function: str, argument: object) -> None:
        """Makes a call whose failure is only logged. After an abort, failures are expected."""
        try:
            self.acl.call(function, argument)
        except (CallFailed, DeviceError) as failure:
            level = logging.DEBUG if self.is_aborted else logging.WARNING
            logger.log(level, "Device %d did not clean up: %s.", self.number, failure)
