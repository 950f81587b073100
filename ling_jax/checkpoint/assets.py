"""A checkpoint's small files: its tokenizer, chat template, stop ids and sampling defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ling_jax.chat.template import ChatTemplate
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.config import Config, token_id_list
from ling_jax.errors import LingError
from ling_jax.files import read_json_object, read_text
from ling_jax.sampling import SamplingParams

MAKERS_SAMPLING = SamplingParams(temperature=0.6, top_p=0.95, top_k=0)
_END_TOKENS = ("<|role_end|>", "<|endoftext|>")


@dataclass(frozen=True)
class Assets:
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    stop_ids: frozenset[int]
    sampling: SamplingParams


def read_assets(folder: Path, config: Config) -> Assets:
    tokenizer_path, generation_path = folder / "tokenizer.json", folder / "generation_config.json"
    tokenizer = Tokenizer.from_file(tokenizer_path) if tokenizer_path.exists() else None
    settings = read_json_object(folder / "tokenizer_config.json", optional=True)
    generation = read_json_object(generation_path, optional=True)
    named = _named_tokens(settings)

    # Every source adds to the stop ids: none replaces another.
    stop_ids = {*config.eos_token_ids}
    stop_ids.update(token_id_list(generation.get("eos_token_id"), str(generation_path)))
    if tokenizer:
        ends = (named.get("eos_token", ""), *_END_TOKENS)
        stop_ids.update(tokenizer.vocabulary[end] for end in ends if end in tokenizer.vocabulary)
    return Assets(
        tokenizer,
        _template(folder, settings, named),
        frozenset(stop_ids),
        _sampling(generation, generation_path),
    )


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`eos_token` and its like, each saved as a string or as an object with `content`."""
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    return {key: token for key, token in tokens.items() if isinstance(token, str)}


def _template(
    folder: Path, settings: Mapping[str, Any], named: Mapping[str, str]
) -> ChatTemplate | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        return ChatTemplate(read_text(path), str(path), named)
    source, path = settings.get("chat_template"), folder / "tokenizer_config.json"
    if isinstance(source, list):  # several templates, by name
        entries = (entry for entry in source if isinstance(entry, dict))
        source = next((x.get("template") for x in entries if x.get("name") == "default"), source)
    if source is not None and not isinstance(source, str):
        raise LingError(f"{path}: `chat_template` must be a string, or list one named default.")
    return ChatTemplate(source, str(path), named) if source else None


def _sampling(generation: Mapping[str, Any], path: Path) -> SamplingParams:
    values = {key: generation.get(key) for key in ("temperature", "top_p", "top_k")}
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return SamplingParams(**values).with_defaults(MAKERS_SAMPLING)  # type: ignore[arg-type]
    except LingError as error:
        raise LingError(f"{path}: {error}") from None
