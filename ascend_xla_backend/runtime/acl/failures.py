"""Turns a failed call or a missed time limit into a message with its cause and the next step."""

from ascend_xla_backend.errors import DeviceError, DeviceFault, DeviceLost, DeviceTimeout
from ascend_xla_backend.runtime.acl.binding import CallFailed, Code
from ascend_xla_backend.runtime.acl.settings import TIMEOUT

_NO_MEMORY = (
    Code.ACL_ERROR_BAD_ALLOC,
    Code.ACL_ERROR_RT_MEMORY_ALLOCATION,
    Code.ACL_ERROR_RT_DEVICE_OOM,
    Code.HCCL_E_OOM,
)
_FAULTS = (
    Code.ACL_ERROR_RT_AICORE_EXCEPTION,
    Code.ACL_ERROR_RT_VECTOR_CORE_EXCEPTION,
    Code.ACL_ERROR_RT_MODEL_EXECUTE,
)
_TIMEOUTS = (
    Code.ACL_ERROR_RT_AICORE_TIMEOUT,
    Code.ACL_ERROR_RT_VECTOR_CORE_TIMEOUT,
    Code.ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
    Code.HCCL_E_TIMEOUT,
)
_MAX_DETAIL = 400  # characters of CANN's own message

_SELFTEST = "Run `python -m ascend_xla_backend selftest`, and attach its report to a bug."
_RESET = "If the card keeps failing, reset it with `npu-smi`."
_FREE_MEMORY = (
    "Stop other programs that use it, which `npu-smi info` lists, or use a smaller model, batch "
    "or cache, or more cards."
)
_CHECK_LINKS = "Check with `npu-smi info` that every card is healthy, and that they are connected."


def explain(failure: CallFailed, device: int, doing: str) -> DeviceError:
    """Returns the error for a call that failed while a device was `doing` something.

    It is a DeviceLost unless the device's work and memory are known to be as they were.
    """
    call = describe(failure)
    if failure.code in _NO_MEMORY:
        kind = DeviceError if failure.function == "aclrtMalloc" else DeviceLost
        return kind(f"Device {device} ran out of memory while {doing}: {call}.", fix=_FREE_MEMORY)
    if failure.code in _TIMEOUTS:
        problem = f"Device {device} timed out while {doing}: {call}."
        return DeviceTimeout(problem, fix=_after_timeout())
    if failure.code in _FAULTS:
        problem = f"A kernel faulted on device {device} while {doing}: {call}."
        fix = f"Try the same call on the emulator, which finds bad addresses. {_SELFTEST} {_RESET}"
        return DeviceFault(problem, fix=fix)
    fix = _CHECK_LINKS if failure.function.startswith("Hccl") else _RESET
    problem = f"Device {device} failed while {doing}: {call}."
    return DeviceLost(problem, fix=f"CANN's log, in ~/ascend/log, may say why. {fix}")


def no_answer(device: int, doing: str, seconds: float) -> DeviceLost:
    """Returns the error for a call into CANN that has not come back."""
    problem = f"Device {device} timed out while {doing}: it gave no answer in {seconds:g} s."
    return DeviceTimeout(problem, fix=_after_timeout())


def no_card(cause: str) -> DeviceError:
    return DeviceError(
        f"No Ascend card can be used: {cause}.",
        fix="Check that `npu-smi info` lists one, that ASCEND_RT_VISIBLE_DEVICES does not hide it, "
        "and that a container has been given /dev/davinci*. Or choose the device `emulator`.",
    )


def describe(failure: CallFailed) -> str:
    """Names a call and its code, with CANN's own message on the same line."""
    names = {code.value: f" ({code.name})" for code in Code}
    detail = " ".join(failure.detail.split())[:_MAX_DETAIL].rstrip(".")
    said = f', and CANN says "{detail}"' if detail else ""
    return f"{failure}{names.get(failure.code, '')}{said}"


def _after_timeout() -> str:
    longer = f"If the work is only slow, raise {TIMEOUT}, which is in seconds."
    return f"{longer} Otherwise a kernel or another rank hangs. {_SELFTEST} {_RESET}"
