"""Writes files and folders whole or not at all.

The contents of `NAME` are written inside a hidden folder beside it, `.NAME.partial`, flushed to
the disk, and renamed into place. That folder is locked meanwhile. Its name is fixed, so the next
attempt clears what a killed one left.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ling_common.errors import UserError


@contextmanager
def new_folder(path: Path, error: type[UserError], *, may_be_empty: bool = False) -> Iterator[Path]:
    """Yields a folder whose contents appear at `path` if the block ends normally.

    Nothing may be at `path` yet, except an empty folder if `may_be_empty`.
    """
    with writing(path, error):
        is_usable = may_be_empty and path.is_dir() and not any(path.iterdir())
    if os.path.lexists(path) and not is_usable:
        raise error(f"{path} already exists.", fix="Remove it, or choose another folder.")
    with _staged(path, error) as staged:
        staged.mkdir()
        yield staged


@contextmanager
def new_file(path: Path, error: type[UserError], *, overwrite: bool = False) -> Iterator[Path]:
    """Yields a path to write to. Its file appears at `path` if the block ends normally."""
    with _staged(path, error) as staged:
        require_new(path, error, overwrite=overwrite)
        yield staged


def require_new(path: Path, error: type[UserError], *, overwrite: bool = False) -> None:
    """Refuses a path that `new_file` would, so that a command can fail before its long part."""
    if path.is_dir() or (path.exists() and not overwrite):
        raise error(f"{path} already exists.", fix="Remove it, or choose another name.")


@contextmanager
def writing(path: Path, error: type[UserError]) -> Iterator[None]:
    """Reports an OSError in the block as a failure to write `path`."""
    try:
        yield
    except OSError as cause:
        problem = f"Cannot write {path}: {cause.strerror or cause}."
        raise error(problem, fix="Check the path and the disk's free space.") from None


def scratch_folder(path: Path) -> Path:
    """Returns the hidden folder in which `path` is staged."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def _staged(path: Path, error: type[UserError]) -> Iterator[Path]:
    """Yields a path whose file or folder is moved to `path` if the block ends normally."""
    with writing(path, error):
        destination = Path(os.path.realpath(path))
        with _locked_scratch(destination, error) as scratch:
            staged = scratch / destination.name
            yield staged
            # Without this, a power cut could keep the name and lose the data.
            for file in filter(Path.is_file, (staged, *staged.rglob("*"))):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            if destination.is_dir():  # it is empty, but a shell may be in it
                for entry in list(staged.iterdir()):
                    entry.rename(destination / entry.name)
            else:
                staged.rename(destination)


@contextmanager
def _locked_scratch(path: Path, error: type[UserError]) -> Iterator[Path]:
    """Yields an empty folder that no other writer of `path` can use, and then removes it."""
    scratch = scratch_folder(path)
    if scratch.is_symlink():  # what it points to is not ours to clear
        raise error(f"{scratch} is in the way.", fix="Remove that link.")
    scratch.mkdir(parents=True, exist_ok=True)
    lock_path = scratch / ".lock"
    with lock_path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder removes the file, so this lock could be on one that is gone.
            is_held = os.path.samestat(os.fstat(lock.fileno()), lock_path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_held = False
        if not is_held:
            raise error(f"Another process is writing {path}.", fix="Wait for it to end.")
        contents = scratch / "contents"
        try:
            shutil.rmtree(contents, ignore_errors=True)
            contents.mkdir()
            yield contents
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
