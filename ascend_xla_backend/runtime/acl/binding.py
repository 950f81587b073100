"""Calls ACL and the Huawei Collective Communication Library (HCCL) through ctypes.

A test holds every signature and constant here to Huawei's headers, whose names they have.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from enum import IntEnum

from ascend_xla_backend.errors import DeviceError
from ascend_xla_backend.runtime.acl.cann import Cann


class Constant(IntEnum):
    """Values of arguments. Several share a number, so they are never looked up by it."""

    ACL_DEV_ATTR_CUBE_CORE_NUM = 102
    ACL_EVENT_TIME_LINE = 8
    ACL_HBM_MEM = 1
    ACL_MEM_MALLOC_HUGE_FIRST = 0
    ACL_MEMCPY_HOST_TO_DEVICE = 1
    ACL_MEMCPY_DEVICE_TO_HOST = 2
    ACL_MEMCPY_DEVICE_TO_DEVICE = 3
    ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL = 1
    HCCL_ROOT_INFO_BYTES = 4108


class Code(IntEnum):
    """The return codes that get advice of their own."""

    HCCL_E_TIMEOUT = 9
    HCCL_E_OOM = 24
    ACL_ERROR_REPEAT_INITIALIZE = 100002
    ACL_ERROR_BAD_ALLOC = 200000
    ACL_ERROR_RT_MEMORY_ALLOCATION = 207001
    ACL_ERROR_RT_DEVICE_OOM = 207018
    ACL_ERROR_RT_MODEL_EXECUTE = 507011
    ACL_ERROR_RT_AICORE_TIMEOUT = 507014
    ACL_ERROR_RT_AICORE_EXCEPTION = 507015
    ACL_ERROR_RT_VECTOR_CORE_TIMEOUT = 507034
    ACL_ERROR_RT_VECTOR_CORE_EXCEPTION = 507035
    ACL_ERROR_RT_STREAM_SYNC_TIMEOUT = 507046


_Handle = c_void_p  # a context, a stream, an event, a graph or a communicator
_Enum = c_int

# These return a code, which is 0 for success.
FUNCTIONS: dict[str, tuple[type, ...]] = {
    "aclInit": (c_char_p,),
    "aclFinalize": (),
    "aclrtGetDeviceCount": (POINTER(c_uint32),),
    "aclrtGetDeviceInfo": (c_uint32, _Enum, POINTER(c_int64)),
    "aclrtSetDevice": (c_int32,),
    "aclrtResetDevice": (c_int32,),
    "aclrtGetCurrentContext": (POINTER(_Handle),),
    "aclrtSetCurrentContext": (_Handle,),
    "aclrtGetMemInfo": (_Enum, POINTER(c_size_t), POINTER(c_size_t)),
    "aclrtMalloc": (POINTER(c_void_p), c_size_t, _Enum),
    "aclrtFree": (c_void_p,),
    "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, _Enum),
    "aclrtMemcpyAsync": (c_void_p, c_size_t, c_void_p, c_size_t, _Enum, _Handle),
    "aclrtMemset": (c_void_p, c_size_t, c_int32, c_size_t),
    "aclrtCreateStream": (POINTER(_Handle),),
    "aclrtSynchronizeStreamWithTimeout": (_Handle, c_int32),
    "aclrtStreamAbort": (_Handle,),
    "aclrtDestroyStreamForce": (_Handle,),
    "aclrtCreateEventExWithFlag": (POINTER(_Handle), c_uint32),
    "aclrtRecordEvent": (_Handle, _Handle),
    "aclrtEventElapsedTime": (POINTER(c_float), _Handle, _Handle),
    "aclrtDestroyEvent": (_Handle,),
    "aclmdlRICaptureBegin": (_Handle, _Enum),
    "aclmdlRICaptureEnd": (_Handle, POINTER(_Handle)),
    "aclmdlRIExecuteAsync": (_Handle, _Handle),
    "aclmdlRIDestroy": (_Handle,),
    "HcclGetRootInfo": (c_void_p,),
    "HcclCommInitRootInfo": (c_uint32, c_void_p, c_uint32, POINTER(_Handle)),
    "HcclCommDestroy": (_Handle,),
}
# These take nothing, and return a string or a null pointer.
TEXT_FUNCTIONS = ("aclrtGetSocName", "aclGetRecentErrMsg")


class CallFailed(Exception):
    """A call that returned an error code. `failures.explain` turns it into a message for users."""

    def __init__(self, function: str, code: int, detail: str = "") -> None:
        super().__init__(f"{function} returned {code}")
        self.function = function
        self.code = code
        self.detail = detail  # in CANN's own words


class Binding:
    """The functions of one installation. Each is looked up when it is first called."""

    def __init__(self, cann: Cann) -> None:
        self._cann = cann
        self._functions: dict[str, Callable[..., int]] = {}
        self._acl = self._load("ascendcl")

    def call(self, name: str, *arguments: object) -> None:
        """Calls one of FUNCTIONS, and raises CallFailed unless it succeeds."""
        if name not in self._functions:
            self._functions[name] = self._look_up(name)
        if code := self._functions[name](*arguments):
            raise CallFailed(name, code, recent_message(self._acl))

    def soc_name(self) -> str:
        """Returns the name of the chip, such as Ascend910B3."""
        return _text("aclrtGetSocName", self._acl)

    def _load(self, name: str) -> ctypes.CDLL:
        path = self._cann.library(name)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise DeviceError(
                f"CANN's {path.name} cannot be loaded: {error}.",
                fix="Source CANN's set_env.sh, and check with `npu-smi info` that the card's "
                "driver is installed.",
            ) from None

    def _look_up(self, name: str) -> Callable[..., int]:
        library = self._load("hccl") if name.startswith("Hccl") else self._acl
        try:
            return ctypes.CFUNCTYPE(c_int, *FUNCTIONS[name])((name, library))
        except AttributeError:
            problem = f"The CANN in {self._cann.home} has no {name}."
            raise DeviceError(problem, fix="Install version 8.5 or later.") from None


def recent_message(library: ctypes.CDLL) -> str:
    """Returns CANN's words on this thread's last error. `library` is ACL, or is linked to it."""
    return _text("aclGetRecentErrMsg", library)


def _text(name: str, library: ctypes.CDLL) -> str:
    assert name in TEXT_FUNCTIONS
    function = ctypes.CFUNCTYPE(c_char_p)((name, library))
    return (function() or b"").decode(errors="replace")
