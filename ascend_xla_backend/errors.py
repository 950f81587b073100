"""Errors, and the places in a kernel's source that they point to."""

from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Source:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"


class AscendError(ValueError):
    """A kernel or option that the backend cannot take. The message names the cause and the fix."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(f"{source}: {message}" if source else message)
        self.message, self.source = message, source
