"""What the checker reports."""

from dataclasses import dataclass
from typing import Literal

from ascend_xla_backend.errors import Source

Kind = Literal[
    "illegal",
    "alignment",
    "overflow",
    "flag",
    "bounds",
    "uninitialised",
    "unwritten",
    "race",
    "deadlock",
    "limit",
    "mismatch",
]
Severity = Literal["error", "warning", "unproved"]


@dataclass(frozen=True)
class Diagnostic:
    """One finding. The severity `unproved` marks what depends on values that were not given."""

    kind: Kind
    message: str
    source: Source | None = None
    severity: Severity = "error"

    def __str__(self) -> str:
        where = f"{self.source}: " if self.source else ""
        return f"{where}{self.severity}: {self.message}"
