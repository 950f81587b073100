"""Reads text as people save it, and writes files and folders whole or not at all."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ascend_xla_backend.errors import AscendError

MAX_TEXT_BYTES = 64 * 2**20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise AscendError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return (
            data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        )
    except OSError as error:
        raise AscendError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise AscendError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AscendError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """A path whose file or folder moves to `path` if all goes well."""
    with writing(path):
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
            yield Path(scratch, path.name)
            Path(scratch, path.name).rename(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder whose contents appear at `path`, which may exist only if it is empty."""
    with _staged(path) as staged:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise AscendError(f"{path} already exists. Remove it, or choose another folder.")
        staged.mkdir()
        yield staged


@contextmanager
def new_file(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """A path to write to, whose file then appears at `path`."""
    with _staged(path) as staged:
        require_new(path, overwrite)
        yield staged


def require_new(path: Path, overwrite: bool) -> None:
    if path.is_dir() or (path.exists() and not overwrite):
        raise AscendError(f"{path} already exists. Remove it, or choose another name.")
