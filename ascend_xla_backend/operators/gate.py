"""The error with which a stage's gate stops a build."""

from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.files import Json

_DEFAULT_FIX = "Mend it, and build again."


class GateError(AscendError):
    """A failed gate. `kind` is a word for programs to match, and `details` go into the JSON."""

    def __init__(
        self, kind: str, message: str, fix: str, source: Source | None = None, **details: Json
    ) -> None:
        super().__init__(message, source, fix=fix)
        self.kind = kind
        self.details = details

    @classmethod
    def of(cls, error: AscendError, kind: str) -> "GateError":
        """Returns any error of the backend as a failed gate, with `kind` unless it has one."""
        if isinstance(error, GateError):
            return error
        if error.fix:
            return cls(kind, error.problem, error.fix, error.source)
        return cls(kind, error.problem.rstrip(".") + ".", _DEFAULT_FIX, error.source)

    def as_data(self, stage: str | None) -> dict[str, Json]:
        """Returns the error as `--json` and the state file give it."""
        source = self.source
        return {
            "stage": stage,
            "kind": self.kind,
            "message": self.problem,
            "fix": self.fix,
            "file": source.file if source else None,
            "line": source.line if source else None,
            "details": self.details,
        }
