"""The shared file reader and writer, raising LingError, and JSON on top of them."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from ling_common import atomic, text
from ling_jax.errors import LingError

JsonObject = Mapping[str, JsonValue]

MAX_TEXT_MIB = 256
MAX_TEXT_BYTES = MAX_TEXT_MIB * 2**20

decode_text = partial(text.decode_text, error=LingError)
read_text = partial(text.read_text, error=LingError, max_mib=MAX_TEXT_MIB)
new_folder = partial(atomic.new_folder, error=LingError)


def parse_json(source: str, origin: str, first_line: int = 1) -> Any:
    try:
        return json.loads(source)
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


def write_json(path: Path, value: Mapping[str, object]) -> None:
    """Writes an object as indented UTF-8 JSON."""
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
