"""Errors, and the places in a kernel's source that they point to."""

import re
from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Source:
    file: str
    line: int
    is_program_text: bool = False  # a line of a parsed Program that names no other source

    def __str__(self) -> str:
        """Safe to put in a comment, in any language."""
        return re.sub(r"[^\w.<>+ -]", "_", PurePath(self.file).name).strip() + f":{self.line}"


class AscendError(ValueError):
    """A kernel or option that the backend cannot take. The message names the cause and the fix."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(f"{source}: {message}" if source else message)
        self.message, self.source = message, source


class EmulatorFault(AscendError):
    """What the emulator found as it ran, such as an address outside its array."""


class UserCodeError(AscendError):
    """An exception from a user's own function, in its words."""
