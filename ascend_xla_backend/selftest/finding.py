"""What a rung's process has found so far. It keeps that in a file, which the parent watches."""

from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel


class Stage(StrEnum):
    STARTING = "starting"
    OPENING = "opening the card"
    PREPARING = "preparing the kernel"
    BUILDING = "building the library"
    RUNNING = "running"
    CLOSING = "closing the card"


class Outcome(StrEnum):
    PASSED = "passed"
    WRONG = "wrong result"
    HANG = "hang"
    FAULT = "fault"  # the card reported an exception in a kernel
    CRASH = "crash"  # the process died
    COMPILE_FAILURE = "compile failure"
    ERROR = "error"  # any other call failed
    SKIPPED = "skipped"


class CardFacts(BaseModel):
    chip: str
    cube_cores: int
    devices: int


class Finding(BaseModel):
    """The state of one rung. It has no `outcome` while the rung is under way."""

    stage: Stage = Stage.STARTING
    run: int = 0  # the one that was started last, from 1
    outcome: Outcome | None = None
    summary: str = ""
    advice: str = ""
    details: list[str] = []
    card: CardFacts | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome not in (None, Outcome.PASSED, Outcome.SKIPPED)

    @classmethod
    def read(cls, path: Path) -> "Finding":
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    def write(self, path: Path) -> None:
        staged = path.with_suffix(".new")
        staged.write_text(self.model_dump_json(), encoding="utf-8")
        staged.replace(path)
