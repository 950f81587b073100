"""The shared file reader and writer, raising AscendError."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

from ascend_xla_backend.errors import AscendError
from ling_common import atomic, text

# What can be written as JSON.
Json: TypeAlias = "float | str | Sequence[Json] | Mapping[str, Json] | None"

read_text = partial(text.read_text, error=AscendError, max_mib=64)
parse_toml = partial(text.parse_toml, error=AscendError)
new_file = partial(atomic.new_file, error=AscendError)
new_folder = partial(atomic.new_folder, error=AscendError, may_be_empty=True)
require_new = partial(atomic.require_new, error=AscendError)
writing = partial(atomic.writing, error=AscendError)
