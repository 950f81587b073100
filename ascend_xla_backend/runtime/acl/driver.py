"""Starts ACL in this process, and ends it at exit."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import c_uint32
from queue import SimpleQueue
from typing import TypeVar

from ascend_xla_backend.runtime.acl import failures
from ascend_xla_backend.runtime.acl.binding import Binding, CallFailed, Code
from ascend_xla_backend.runtime.acl.cann import Cann

logger = logging.getLogger(__name__)
_T = TypeVar("_T")


class Worker:
    """A thread that runs tasks in order.

    Every call into CANN is made on one, so that its caller can stop waiting. Unlike an executor's
    thread, it does not hold up the process's exit, and a finaliser may safely give it a task.
    """

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, task: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()

        def run() -> None:
            nonlocal task
            try:
                result = task()
            except BaseException as error:
                future.set_exception(error)
            else:
                del task  # what it refers to is free again by the time that the caller wakes
                future.set_result(result)

        self._tasks.put(run)
        return future

    def stop(self) -> None:
        """Ends the thread once the tasks so far are done."""
        self._tasks.put(None)

    def _run(self) -> None:
        while task := self._tasks.get():
            task()
            del task


class Driver:
    """ACL's state for the whole process, which another library such as torch_npu may share."""

    def __init__(self, cann: Cann) -> None:
        self.acl = Binding(cann)
        self.worker = Worker("acl")
        self.unfinished: list[Future[None]] = []  # the closing of devices that hang
        self.is_ours = False  # whoever initialises ACL finalises it

    def start(self, timeout: float) -> int:
        """Initialises ACL unless that has been done, and returns the number of devices."""
        try:
            count = self.worker.submit(self._start).result(timeout)
        except CallFailed as failure:
            raise failures.no_card(failures.describe(failure)) from None
        except TimeoutError:
            raise failures.no_card(f"the driver gave no answer in {timeout:g} s") from None
        if not count:
            raise failures.no_card("CANN finds no device")
        return count

    def finish(self, timeout: float) -> bool:
        """Finalises ACL if it is ours. Returns False if that, or a device, hangs."""
        if not all(future.done() for future in self.unfinished):
            return False
        if not self.is_ours:
            return True
        self.is_ours = False
        try:
            self.worker.submit(lambda: self.acl.call("aclFinalize")).result(timeout)
        except CallFailed as failure:
            logger.warning("ACL did not end cleanly: %s.", failures.describe(failure))
        except TimeoutError:
            return False
        return True

    def _start(self) -> int:
        try:
            self.acl.call("aclInit", None)
            self.is_ours = True
        except CallFailed as failure:
            if failure.code != Code.ACL_ERROR_REPEAT_INITIALIZE:
                raise
        count = c_uint32()
        self.acl.call("aclrtGetDeviceCount", count)
        return count.value
