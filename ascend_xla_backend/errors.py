"""Errors, and the places in a kernel's source that they point to."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from ling_common.errors import UserError


@dataclass(frozen=True)
class Source:
    """A line of a kernel's source."""

    file: str
    line: int
    is_program_text: bool = False  # a line of a parsed Program that names no other source

    def __str__(self) -> str:
        """Returns `file:line`, made safe to put in a comment in any language."""
        return re.sub(r"[^\w.<>+ -]", "_", PurePath(self.file).name).strip() + f":{self.line}"


class AscendError(UserError):
    """A kernel or option that the backend cannot take. The message names the cause and the fix."""

    def __init__(self, message: str, source: Source | None = None, *, fix: str = "") -> None:
        super().__init__(message, fix=fix)
        self.message = str(self)  # without the source
        self.source = source
        if source:
            self.args = (f"{source}: {self.message}",)


class EmulatorFault(AscendError):
    """A fault that the emulator found as it ran, such as an address outside its array."""


class DeviceError(AscendError):
    """A card, or Huawei's toolkit for it, that is missing or cannot do what was asked."""


class DeviceLost(DeviceError):
    """A fault or a time-out, after which the card was closed. Every array on it is gone."""


class DeviceFault(DeviceLost):
    """An exception that the card found in a kernel."""


class DeviceTimeout(DeviceLost):
    """Work on the card that did not finish within its time limit."""


class BuildError(DeviceError):
    """A library that CANN's compiler refused, or did not finish within its time limit."""


class UserCodeError(AscendError):
    """An exception from a user's own function, in its words."""
