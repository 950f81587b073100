"""Text and JSON files, read as people save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from ling_jax.errors import LingError

MAX_TEXT_BYTES = 256 * 2**20


def decode_text(data: bytes, origin: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any style of line ending."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LingError(f"{origin}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise LingError(f"{origin} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise LingError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise LingError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Split it.")
    return decode_text(data, str(path))


def parse_json(text: str, origin: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{origin}:{first_line + error.lineno - 1}"
        raise LingError(
            f"{where}: invalid JSON at column {error.colno} ({error.msg}). Correct it there."
        ) from None
    except (RecursionError, ValueError):
        raise LingError(f"{origin}: the JSON nests too deeply or has a huge number.") from None


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    value = parse_json(read_text(path), str(path))
    if not isinstance(value, dict):
        raise LingError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
