"""How a stage fails."""

from typing import Any

from ascend_xla_backend.errors import AscendError, Source, UserCodeError


class GateError(AscendError):
    """`kind` is a word for programs to match, `fix` says what to do, and `details` are JSON."""

    def __init__(
        self, kind: str, message: str, fix: str, source: Source | None = None, **details: Any
    ) -> None:
        super().__init__(f"{message} {fix}".strip(), source)
        self.kind, self.finding, self.fix, self.details = kind, message, fix, details

    @classmethod
    def of(cls, error: AscendError, kind: str) -> "GateError":
        """The backend's errors end with a sentence that gives the fix."""
        if isinstance(error, GateError):
            return error
        message, stop, fix = error.message.rpartition(". ")
        if not stop or isinstance(error, UserCodeError):
            return cls(
                kind, error.message.rstrip(".") + ".", "Mend it, and build again.", error.source
            )
        return cls(kind, f"{message}.", fix, error.source)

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
