"""A checkpoint's tokenizer.json."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from ling_jax.errors import LingError
from ling_jax.files import read_text

# These carry a reply's structure, so they are decoded even if the tokenizer flags them special.
REPLY_TAGS = frozenset(
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
)


class Tokenizer:
    def __init__(self, definition: str, origin: str = "tokenizer.json") -> None:
        try:
            # Fine-tuning often leaves these behind, and they would silently change prompts.
            plain = json.loads(definition) | {"truncation": None, "padding": None}
            self.definition = json.dumps(plain)
            loaded: Any = tokenizers.Tokenizer.from_str(self.definition)
            loaded = loaded.compile() if hasattr(loaded, "compile") else loaded  # from version 1.0
        except Exception as error:  # the library raises a bare Exception
            raise LingError(
                f"{origin} is not a usable tokenizer ({error}). Fetch it again."
            ) from None
        self._inner = loaded
        self.vocabulary: dict[str, int] = loaded.get_vocab()
        self.known_ids = frozenset(self.vocabulary.values())
        self.longest_token = max(map(len, self.vocabulary), default=1)
        added = getattr(loaded, "added_tokens", None) or loaded.get_added_tokens_decoder()
        # Tokens that steer the conversation and are never shown.
        self.control_tokens: dict[int, str] = {
            token_id: token.content
            for token_id, token in added.items()
            if token.special and token.content not in REPLY_TAGS
        }

    @classmethod
    def from_file(cls, path: Path) -> "Tokenizer":
        return cls(read_text(path), str(path))

    def encode(self, text: str) -> list[int]:
        """Adds neither a start nor an end token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LingError(
                f"The text is not valid Unicode at character {error.start}. Pass it as UTF-8."
            ) from None
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Bytes that are not valid UTF-8 become U+FFFD."""
        shown = [token for token in token_ids if token not in self.control_tokens]
        return str(self._inner.decode(shown, skip_special_tokens=False))
