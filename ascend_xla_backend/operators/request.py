"""A request as the command line gives it: a TOML file, a text file, or the words themselves."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json, parse_toml, read_text

MAX_CHARACTERS = 100_000


@dataclass(frozen=True)
class Request:
    """A request before it is validated. Files that `table` names are found from `folder`."""

    table: Mapping[str, Json]
    folder: Path

    @property
    def is_in_words(self) -> bool:
        return "words" in self.table and not self.table.keys() & {"function", "formula"}


def read_request(given: str) -> Request:
    """Reads the command line's request. A single word is taken for a file's name."""
    path = Path(given)
    is_toml = path.suffix.lower() == ".toml"
    is_file = is_toml or len(given.split()) < 2 or os.path.isfile(given)  # noqa: PTH113
    text = read_text(path) if is_file else given
    if not 0 < len(text.strip()) <= MAX_CHARACTERS:
        raise AscendError(
            f"a request must have 1 to {MAX_CHARACTERS:,} characters.", fix="Resize it."
        )
    if not is_toml:
        return Request({"words": text.strip()}, Path.cwd())
    return Request(parse_toml(text, str(path)), path.parent.absolute())
