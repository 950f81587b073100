"""Encodes and decodes text with a checkpoint's tokenizer.json."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import llguidance
import tokenizers

from ling_jax.chat.base_tokenizer import BaseTokenizer, as_utf8
from ling_jax.chat.tokenizer_config import (
    SENTENCEPIECE_DECODERS,
    SENTENCEPIECE_SPACE,
    TokenizerConfig,
)
from ling_jax.errors import LingError
from ling_jax.files import read_text

_UNMERGEABLE = "\ufdd0"  # a noncharacter, which no SentencePiece vocabulary joins to other text
# llguidance recognises a SentencePiece vocabulary only by this form of its decoder.
_SENTENCEPIECE_DECODER = {"type": "Sequence", "decoders": SENTENCEPIECE_DECODERS}


class Tokenizer(BaseTokenizer):
    """A tokenizer that Hugging Face's `tokenizers` library runs."""

    def __init__(
        self,
        definition: str,
        origin: str = "tokenizer.json",
        reply_tags: Collection[str] = (),
        config: TokenizerConfig | None = None,
    ) -> None:
        """Loads a tokenizer from the text of its file, which errors call `origin`.

        The tokens in `reply_tags` are decoded even if they are special.
        """
        try:
            # Fine-tuning often leaves these settings behind, which would silently change prompts.
            plain = json.loads(definition) | {"truncation": None, "padding": None}
            self.definition = json.dumps(config.apply_to(plain) if config else plain)
            loaded: Any = tokenizers.Tokenizer.from_str(self.definition)
            loaded = loaded.compile() if hasattr(loaded, "compile") else loaded  # from version 1.0
        except Exception as error:  # the library raises a bare Exception
            raise LingError(
                f"{origin} is not a usable tokenizer ({error}). Fetch it again."
            ) from None
        self._inner = loaded
        self.vocabulary = loaded.get_vocab()
        self.known_ids = frozenset(self.vocabulary.values())
        self.longest_token = max(map(len, self.vocabulary), default=1)
        added = getattr(loaded, "added_tokens", None)  # from version 1.0
        if added is None:
            added = loaded.get_added_tokens_decoder()
        self.control_tokens = {
            token_id: token.content
            for token_id, token in added.items()
            if token.special and token.content not in reply_tags
        }

    @classmethod
    def from_file(
        cls, path: Path, reply_tags: Collection[str] = (), config: TokenizerConfig | None = None
    ) -> "Tokenizer":
        """Reads a tokenizer.json."""
        return cls(read_text(path), str(path), reply_tags, config)

    @cached_property
    def prepends_space(self) -> bool:
        """Whether a space is put before the text that is encoded, as SentencePiece does."""
        first = self.encode("a")[:1]
        spellings = (token for token, number in self.vocabulary.items() if number in first)
        return any(spelling.startswith(SENTENCEPIECE_SPACE) for spelling in spellings)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        as_utf8(text)
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of text that follows other text, and so gets no space prepended."""
        # A placeholder takes the prepended space, and its tokens are then dropped.
        placeholder = _UNMERGEABLE if self.prepends_space else ""
        skipped = len(self.encode(placeholder))
        return self.encode(placeholder + text)[skipped:]

    def encode_plain(self, text: str) -> list[int]:
        return self._without_added_tokens.encode_continuation(text)

    def decode_all(self, token_ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(token_ids), skip_special_tokens=False))

    def token_bytes(self, count: int) -> list[bytes]:
        size = max(count, max(self.known_ids) + 1)
        definition = self.definition
        if self.prepends_space:
            definition = json.dumps(json.loads(definition) | {"decoder": _SENTENCEPIECE_DECODER})
        try:
            read = llguidance.LLTokenizer(definition, size, eos_token=0, slices=[])
        except ValueError as error:
            raise LingError(f"This tokenizer's tokens cannot be read as bytes ({error}).") from None
        return [read.decode_bytes([token]) for token in range(count)]

    @cached_property
    def _without_added_tokens(self) -> "Tokenizer":
        bare: dict[str, object] = {"added_tokens": [], "post_processor": None}
        return Tokenizer(json.dumps(json.loads(self.definition) | bare))
