"""A build's folder: its state file, its log, and a folder of artefacts for each stage."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json, new_file, read_text, writing
from ling_common.atomic import scratch_folder

FORMAT = 1
STAGES = ("specify", "reference", "design", "construct", "verify", "tune", "package")
STATE = "state.json"
LOG = "log.md"

_T = TypeVar("_T")
Status = Literal["pending", "running", "passed", "failed"]


@dataclass(frozen=True)
class Record:
    """A stage's entry in the state. `inputs` is a digest of all that its `artefacts` came from."""

    status: Status = "pending"
    retries: int = 0
    inputs: str | None = None
    artefacts: dict[str, str] = field(default_factory=dict)  # SHA-256, by path in its folder


@dataclass(frozen=True)
class Note:
    """An entry in the log. One with a `topic` holds what later rounds on that topic must `heed`."""

    stage: str
    text: str
    topic: str | None = None
    heed: Json = None


@dataclass
class State:
    """The contents of a build's state.json."""

    folder: Path
    stages: dict[str, Record] = field(default_factory=lambda: dict.fromkeys(STAGES, Record()))
    log: list[Note] = field(default_factory=list)
    error: dict[str, Json] | None = None

    @property
    def status(self) -> Status:
        statuses = {record.status for record in self.stages.values()}
        return "failed" if self.error else "passed" if statuses == {"passed"} else "running"

    def remembered(self, topic: str, kind: type[_T]) -> list[_T]:
        """Returns what the log holds on a topic, oldest first, each as a `kind`."""
        notes = (note for note in self.log if note.topic == topic)
        return [typed(note.heed, kind, self.folder / STATE) for note in notes]

    def save(self) -> None:
        """Writes state.json and log.md, each atomically."""
        data: Json = {
            "format": FORMAT,
            "status": self.status,
            "stages": {name: asdict(record) for name, record in self.stages.items()},
            "error": self.error,
            "log": [{k: v for k, v in asdict(x).items() if v is not None} for x in self.log],
        }
        entries = (f"## {n}. {x.stage}\n\n{indented(x.text)}\n" for n, x in enumerate(self.log, 1))
        for name, text in ((STATE, as_json(data)), (LOG, "\n".join(["# Build log\n", *entries]))):
            with new_file(self.folder / name, overwrite=True) as staged:
                staged.write_text(text, encoding="utf-8", errors="replace")

    def clear(self, stage: str) -> Path | None:
        """Removes a stage's folder. One that someone has changed is moved, to the path returned."""
        folder = self.folder / stage
        record = self.stages[stage]
        if not folder.exists():
            return None
        is_ours = record.status == "running" or hashes(folder).items() <= record.artefacts.items()
        with writing(folder):
            if is_ours and folder.is_dir() and not folder.is_symlink():
                shutil.rmtree(folder)
                return None
            places = (self.folder / f"{stage}.edited{n}" for n in count(1))
            return folder.rename(next(x for x in places if not x.exists()))


@contextmanager
def open_state(folder: Path) -> Iterator[State]:
    """Locks a folder and yields its state. It must be new, empty or an earlier build's."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AscendError(
                f"Another build is using {folder}.", fix="Wait for it to end."
            ) from None
        litter = _litter(folder)
        is_new = not (folder / STATE).exists()
        if is_new and set(folder.iterdir()) - set(litter):
            raise AscendError(
                f"{folder} has files, and is not a build.", fix="Choose another folder."
            )
        state = State(folder) if is_new else _read(folder)
        for path in litter:
            shutil.rmtree(path, ignore_errors=True)
        yield state
    finally:
        os.close(handle)


def _litter(folder: Path) -> list[Path]:
    """Finds what a killed run was staging. Version 0.1.0 gave those folders random names."""
    found: list[Path] = []
    for name in (*STAGES, STATE, LOG):
        found += folder.glob(scratch_folder(folder / name).name)
        found += folder.glob(f".{name}.{'?' * 8}")
    return found


def _read(folder: Path) -> State:
    path = folder / STATE
    text = read_text(path)
    try:
        data = json.loads(text)
        if (version := data["format"]) == FORMAT:
            stages = {name: Record(**data["stages"][name]) for name in STAGES}
            if not all(isinstance(x.artefacts, dict) and x.retries >= 0 for x in stages.values()):
                raise ValueError("a stage is damaged")
            return State(folder, stages, [Note(**x) for x in data["log"]])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise AscendError(
            f"{path} is not a build's state: {fault}.", fix="Choose another folder."
        ) from None
    raise AscendError(
        f"{path} has format {version!r}, and this version reads 1.", fix="Upgrade ling-jax."
    )


def hashes(folder: Path) -> dict[str, str]:
    """Returns the SHA-256 of each file in a folder, by its relative path."""
    found = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.relative_to(folder).parts:
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256")
            found[str(path.relative_to(folder))] = sha256.hexdigest()
    return found


def typed(data: Json, kind: type[_T], path: Path) -> _T:
    """Converts JSON that a build wrote to `path` into the type that it was written from."""
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError:
        raise AscendError(f"{path} is damaged.", fix="Choose another folder.") from None


def digest(*parts: object) -> str:
    """Hashes values as JSON, or else by their `repr`."""
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def as_json(data: Json) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def indented(text: str) -> str:
    """Formats text as a Markdown code block, so that no part of it can become markup."""
    return "\n".join(f"    {line}".rstrip() for line in str(text).splitlines())
