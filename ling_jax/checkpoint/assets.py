"""Reads a checkpoint's tokenizer, chat template, stop ids and sampling defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ling_jax.chat.base_tokenizer import BaseTokenizer
from ling_jax.chat.format import ChatFormat, SamplingDefaults
from ling_jax.chat.template import ChatTemplate
from ling_jax.chat.tiktoken_tokenizer import TiktokenTokenizer
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.chat.tokenizer_config import TokenizerConfig
from ling_jax.errors import LingError
from ling_jax.files import read_json_object, read_text
from ling_jax.models.config import ModelConfig
from ling_jax.models.keys import ConfigKeys
from ling_jax.sampling import SamplingParams


@dataclass(frozen=True)
class Assets:
    """All that a checkpoint needs, besides its weights, to turn prompts into replies."""

    tokenizer: BaseTokenizer | None
    template: ChatTemplate | None
    stop_ids: frozenset[int]
    sampling: SamplingParams
    chat_format: ChatFormat

    def unknown_ids(self, vocab_size: int) -> np.ndarray:
        """Returns the ids that the model has logits for, but that the tokenizer lacks."""
        unknown = set(range(vocab_size)) - self.tokenizer.known_ids if self.tokenizer else set()
        return np.array(sorted(unknown), np.int64)


def read_assets(folder: Path, config: ModelConfig, chat_format: ChatFormat) -> Assets:
    """Reads the small files in `folder`. Any of them may be missing."""
    tokenizer_config = TokenizerConfig.read(folder)
    tokenizer = _tokenizer(folder, chat_format, tokenizer_config)
    generation_path = folder / "generation_config.json"
    generation = read_json_object(generation_path, optional=True)

    # Every source adds to the stop ids, and none replaces another.
    stop_ids = set(config.eos_token_ids)
    stop_ids.update(ConfigKeys(generation, str(generation_path)).token_ids("eos_token_id"))
    if tokenizer:
        ends = (tokenizer_config.named_tokens.get("eos_token", ""), *chat_format.end_tokens)
        stop_ids.update(tokenizer.vocabulary[end] for end in ends if end in tokenizer.vocabulary)
    return Assets(
        tokenizer,
        _template(folder, tokenizer_config),
        frozenset(stop_ids),
        _sampling(generation, generation_path, chat_format.sampling),
        chat_format,
    )


def _tokenizer(
    folder: Path, chat_format: ChatFormat, config: TokenizerConfig
) -> BaseTokenizer | None:
    """Returns the tokenizer in tokenizer.json, or else the one in tiktoken.model."""
    path = folder / "tokenizer.json"
    if path.exists():
        return Tokenizer.from_file(path, chat_format.reply_tags, config)
    path = folder / "tiktoken.model"
    if chat_format.split_pattern and path.exists():
        return TiktokenTokenizer(path, chat_format.split_pattern, chat_format.reply_tags, config)
    return None


def _template(folder: Path, tokenizer_config: TokenizerConfig) -> ChatTemplate | None:
    """Returns the template in chat_template.jinja, or else the one in tokenizer_config.json."""
    named = tokenizer_config.named_tokens
    path = folder / "chat_template.jinja"
    if path.exists():
        tool_path = folder / "additional_chat_templates" / "tool_use.jinja"
        for_tools = read_text(tool_path) if tool_path.exists() else None
        return ChatTemplate(read_text(path), str(path), named, for_tools)
    path = folder / "tokenizer_config.json"
    source = tokenizer_config.settings.get("chat_template")
    by_name = source if isinstance(source, dict) else {}
    if isinstance(source, list):
        by_name = {str(x.get("name")): x.get("template") for x in source if isinstance(x, dict)}
    source = by_name.get("default", source)
    for_tools = x if isinstance(x := by_name.get("tool_use"), str) else None
    if source is not None and not isinstance(source, str):
        raise LingError(f"{path}: `chat_template` must be a string, or list one named default.")
    return ChatTemplate(source, str(path), named, for_tools) if source else None


def _sampling(
    generation: Mapping[str, Any], path: Path, family: SamplingDefaults
) -> SamplingParams:
    """Returns the default sampling: the settings of generation_config.json over the family's."""
    values: dict[str, Any] = {
        "temperature": family.temperature,
        "top_p": family.top_p,
        "top_k": family.top_k,
    }
    for key in family.read_from_checkpoint:
        if generation.get(key) is not None:
            values[key] = generation[key]
    do_sample = generation.get("do_sample")
    if not isinstance(do_sample, bool):
        do_sample = family.do_sample
    if not do_sample:
        # Only the temperature changes, so a request that gives its own is sampled as usual.
        values["temperature"] = 0
    try:
        return SamplingParams(**values)
    except LingError as error:
        raise LingError(f"{path}: {error}") from None
