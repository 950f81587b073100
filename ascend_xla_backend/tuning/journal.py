"""The times that an unfinished search has found, so that it can resume after an interruption."""

import json
from contextlib import suppress
from pathlib import Path

from ascend_xla_backend.files import writing

Outcome = float | str  # a time, or why there is none


class Journal:
    """An append-only log of outcomes, by the fingerprint of what was timed.

    Without a path it is only in memory.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._outcomes: dict[str, Outcome] = {}
        for line in path.read_bytes().splitlines() if path and path.is_file() else ():
            with suppress(ValueError, TypeError):  # the last line may have been cut short
                fingerprint, outcome = json.loads(line)
                if isinstance(outcome, float | str):
                    self._outcomes[fingerprint] = outcome

    def __len__(self) -> int:
        return len(self._outcomes)

    def get(self, fingerprint: str) -> Outcome | None:
        return self._outcomes.get(fingerprint)

    def add(self, fingerprint: str, outcome: Outcome) -> None:
        self._outcomes[fingerprint] = outcome
        if self._path:
            with writing(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a") as file:
                    file.write("\n" + json.dumps([fingerprint, outcome]))

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
