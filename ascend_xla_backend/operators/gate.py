"""How a stage fails."""

from typing import Any

from ascend_xla_backend.errors import AscendError, Source


class GateError(AscendError):
    """`kind` is a word for programs to match, `fix` says what to do, and `details` are JSON."""

    def __init__(
        self, kind: str, message: str, fix: str, source: Source | None = None, **details: Any
    ) -> None:
        super().__init__(f"{message} {fix}".strip(), source)
        self.kind, self.finding, self.fix, self.details = kind, message, fix, details

    @classmethod
    def of(cls, error: AscendError, kind: str) -> "GateError":
        """Any other error's last sentence is its fix."""
        if isinstance(error, GateError):
            return error
        message, stop, fix = error.message.rpartition(". ")
        return cls(kind, f"{message}." if stop else fix, fix if stop else "", error.source)

    def as_data(self, stage: str | None) -> dict[str, Any]:
        source = self.source
        return {
            "stage": stage,
            "kind": self.kind,
            "message": self.finding,
            "fix": self.fix,
            "file": source and source.file,
            "line": source and source.line,
            "details": self.details,
        }
