"""Reads text files as people save them."""

import io
import json
import tomllib
from pathlib import Path

from pydantic import JsonValue

from ling_common.errors import UserError


def read_text(path: Path, error: type[UserError], max_mib: int) -> str:
    """Reads a text file of at most `max_mib` MiB. See `decode_text`."""
    limit = max_mib * 2**20
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.", fix="Check the path.") from None
    if len(data) > limit:
        raise error(f"{path} is over the limit of {max_mib} MiB.", fix="Give a smaller file.")
    return decode_text(data, str(path), error)


def decode_text(data: bytes, origin: str, error: type[UserError]) -> str:
    """Decodes text, dropping a byte-order mark and turning every line ending into a newline.

    The encoding is the one that `json.loads` would choose: UTF-8, or the UTF-16 that Windows tools
    write. `origin` names the text in errors.
    """
    fix = "Save it as UTF-8."
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as cause:
        line = cause.object.count(b"\n", 0, cause.start) + 1
        raise error(f"{origin}:{line}: this is not UTF-8 text.", fix=fix) from None
    if "\0" in text:
        raise error(f"{origin} holds NUL bytes, so it is not UTF-8 text.", fix=fix)
    return text


def parse_toml(text: str, origin: str, error: type[UserError]) -> dict[str, JsonValue]:
    """Parses a TOML document. `origin` names it in errors."""
    try:
        return tomllib.loads(text)
    except ValueError as cause:
        raise error(f"{origin} is not valid TOML: {cause}.", fix="Correct that line.") from None
    except RecursionError:
        raise error(f"{origin} nests too deeply.", fix="Flatten its tables and lists.") from None
