"""Chooses the runtime and the chip that a device's name and the enclosing contexts stand for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ascend_xla_backend.chip import Chip, ChipLike, find_chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.runtime.acl.runtime import acl_runtime
from ascend_xla_backend.runtime.emulator.launch import Emulator
from ascend_xla_backend.runtime.protocol import Runtime
from ascend_xla_backend.target import current_chip

_RUNTIME: ContextVar[Runtime | None] = ContextVar("ascend_runtime", default=None)


def check_device(device: str | None) -> None:
    if device not in (None, "emulator") and _first_card(device) is None:
        fix = "Choose `emulator`, or `npu` for an Ascend card."
        raise AscendError(f"There is no device {device!r:.40}.", fix=fix)


def find_runtime(device: str | None, shuffle: int | None = None) -> Runtime:
    """Returns a device's runtime: by default the enclosing context's, and else the emulator.

    The emulator's `shuffle` is also by default the enclosing context's.
    """
    check_device(device)
    enclosing = current_runtime()
    first = _first_card(device)
    runtime = enclosing if first is None else acl_runtime(first)
    if isinstance(runtime, Emulator):
        return runtime if shuffle is None else Emulator(shuffle)
    if runtime is None or device == "emulator":
        return Emulator(shuffle)
    if shuffle is not None:
        raise AscendError("Only the emulator can shuffle its pipes.", fix="Leave `shuffle` out.")
    return runtime


def _first_card(device: object) -> int | None:
    """Returns the card of the first rank, if `device` is `npu` or, say, `npu:4`."""
    match = re.fullmatch(r"npu(?::([0-9]{1,4}))?", device) if isinstance(device, str) else None
    return int(match[1] or 0) if match else None


def find_target(runtime: Runtime, asked: ChipLike | None) -> Chip:
    """Returns the chip to compile for. A card takes no default from the emulator's context."""
    if asked is not None:
        return runtime.chip_for(find_chip(asked))
    inherits = isinstance(runtime, Emulator) or runtime is current_runtime()
    return runtime.chip_for(current_chip() if inherits else None)


def current_runtime() -> Runtime | None:
    """Returns the runtime of the enclosing `emulate` or `on_device`, if there is one."""
    return _RUNTIME.get()


@contextmanager
def selecting(runtime: Runtime) -> Iterator[None]:
    """Makes `runtime` the current one."""
    token = _RUNTIME.set(runtime)
    try:
        yield
    finally:
        _RUNTIME.reset(token)
