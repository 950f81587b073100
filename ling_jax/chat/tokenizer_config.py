"""Applies tokenizer_config.json and special_tokens_map.json to a tokenizer, as transformers 5 does.

A tokenizer.json is not the whole truth. These two files name its special tokens, can add tokens
that it lacks, and name a tokenizer class, whose way of splitting text replaces the file's own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ling_jax.errors import LingError
from ling_jax.files import read_json_object

SENTENCEPIECE_SPACE = "\u2581"
# These steps turn SentencePiece tokens back into text, keeping a space at its start.
SENTENCEPIECE_DECODERS: tuple[dict[str, Any], ...] = (
    {"type": "Replace", "pattern": {"String": SENTENCEPIECE_SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
)
_GPT2_CLASSES = ("GPT2Tokenizer", "GPT2TokenizerFast")
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerConfig:
    """A checkpoint's tokenizer settings, under the keys that tokenizer_config.json uses."""

    settings: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "TokenizerConfig":
        """Reads the settings in a checkpoint's folder. Either file may be missing."""
        path = folder / "tokenizer_config.json"
        settings = read_json_object(path, optional=True)
        if not _is_token_table(settings.get("added_tokens_decoder") or {}):
            raise LingError(
                f"{path}: `added_tokens_decoder` must map ids to objects that have a `content`. "
                "Correct it, or fetch the file again."
            )
        if "added_tokens_decoder" not in settings:
            # Only checkpoints from before that key existed keep their tokens in the other file.
            settings |= read_json_object(folder / "special_tokens_map.json", optional=True)
        if settings.get("tokenizer_class") in _LLAMA_CLASSES:
            settings = _LLAMA_TOKENS | settings
        return cls(settings)

    @property
    def named_tokens(self) -> dict[str, str]:
        """The text of `bos_token`, `eos_token` and their like, which chat templates use."""
        named = {key: value for key, value in self.settings.items() if key.endswith("_token")}
        return {key: text for key, value in named.items() if (text := _token_text(value))}

    @property
    def listed_tokens(self) -> dict[int, Mapping[str, Any]]:
        """The entries of `added_tokens_decoder` by id. Each has a `content`."""
        table = self.settings.get("added_tokens_decoder") or {}
        return {int(token_id): token for token_id, token in table.items()}

    def apply_to(self, definition: dict[str, Any]) -> dict[str, Any]:
        """Returns the contents of a tokenizer.json with these settings applied."""
        changes: dict[str, Any] = {"added_tokens": self._added_tokens(definition)}
        class_name = self.settings.get("tokenizer_class")
        # Some byte-level tokenizers name Llama's class too, and must be left as they are.
        if class_name in _LLAMA_CLASSES and definition["model"].get("byte_fallback"):
            changes |= self._sentencepiece_pipeline()
        elif class_name in _GPT2_CLASSES:
            changes |= self._gpt2_pipeline()
        return definition | changes

    def _added_tokens(self, definition: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns the tokenizer's added tokens, followed by those that only the settings list."""
        added = {token["content"]: token for token in definition.get("added_tokens") or ()}
        for token_id, token in self.listed_tokens.items():
            added.setdefault(token["content"], _added_token(token_id, token))
        vocabulary = definition["model"].get("vocab")
        listed = self.settings.get("additional_special_tokens") or ()
        for text in (*self.named_tokens.values(), *map(_token_text, listed)):
            if isinstance(vocabulary, dict) and text in vocabulary:
                special = {"content": text, "special": True}
                added.setdefault(text, _added_token(vocabulary[text], special))
        return sorted(added.values(), key=lambda token: token["id"])

    def _gpt2_pipeline(self) -> dict[str, Any]:
        """Returns the steps that transformers' `GPT2Tokenizer` puts in place of the file's own."""
        byte_level = {
            "type": "ByteLevel",
            "add_prefix_space": bool(self.settings.get("add_prefix_space")),
            "trim_offsets": True,
            "use_regex": True,
        }
        return {"normalizer": None, "pre_tokenizer": byte_level}

    def _sentencepiece_pipeline(self) -> dict[str, Any]:
        """Returns the steps that transformers' `LlamaTokenizer` puts in place of the file's own."""
        decoders = list(SENTENCEPIECE_DECODERS)
        if self.settings.get("add_prefix_space") is False:
            scheme = "never"
        else:
            # The legacy rule also prepends a space after each special token.
            scheme = "always" if self.settings.get("legacy") else "first"
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": None,
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": SENTENCEPIECE_SPACE,
                "prepend_scheme": scheme,
                "split": False,
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
        }


def _is_token_table(table: object) -> bool:
    return isinstance(table, dict) and all(
        key.isdecimal() and isinstance(token, dict) and _token_text(token)
        for key, token in table.items()
    )


def _token_text(token: object) -> str | None:
    """Returns the text of a token, which is saved as a string or as an object with `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _added_token(token_id: int, token: Mapping[str, Any]) -> dict[str, Any]:
    flags = {flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS}
    return {"id": token_id, "content": token["content"], **flags}
