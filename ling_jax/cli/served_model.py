"""Applies the options of `serve` that change how a checkpoint's small files are read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ling_jax.chat.format import ChatFormat
from ling_jax.chat.registry import REASONING_PARSERS, TOOL_CALL_PARSERS
from ling_jax.chat.template import ChatTemplate
from ling_jax.chat.tokenizer_config import TokenizerConfig
from ling_jax.checkpoint.assets import Assets, read_assets
from ling_jax.checkpoint.location import Location, locate
from ling_jax.cli.display import note
from ling_jax.errors import LingError
from ling_jax.files import parse_json, read_json_object, read_text
from ling_jax.models.config import ModelConfig, text_settings
from ling_jax.models.registry import family_of, read_config
from ling_jax.sampling import MODEL_SETTINGS, SamplingParams

DEMO_NAME = "demo"
_Parser = TypeVar("_Parser")
_VLLM_SAMPLING = SamplingParams(temperature=1, top_p=1, top_k=0)
_MARKER_PARSER = "kimi_k3"  # its tags are made of tokens that only that family has


@dataclass(frozen=True)
class AssetOptions:
    """The options that replace a checkpoint's template, parsers or sampling defaults."""

    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: str = "auto"
    override_generation_config: str | None = None


@dataclass(frozen=True)
class ServedModel:
    """A checkpoint whose config has been read, so that options are checked before it loads."""

    name: str  # as the command line gave it
    location: Location
    config: ModelConfig

    @classmethod
    def find(cls, model: str | None, rope_scaling: str | None) -> "ServedModel":
        """Finds the checkpoint, and reads its config."""
        location = locate(model)
        return cls(
            model or DEMO_NAME, location, read_config(location.folder / "config.json", rope_scaling)
        )

    def context(self, asked: int | None) -> int | None:
        """Returns `--max-model-len`, cut to the model's context. -1 asks for all of that."""
        most = self.config.context_length
        if asked is not None and asked > most:
            note(
                f"Serving a context of {most:,} tokens, which is all that the model has, and not "
                f"{asked:,}. --rope-scaling can stretch it."
            )
            return most
        return most if asked == -1 else asked

    def check_quantization(self, name: str | None) -> None:
        """Refuses vLLM's `--quantization` where it would quantise a checkpoint as it loads."""
        if name is None:
            return
        raw = read_json_object(self.location.folder / "config.json")
        declared = raw.get("quantization_config") or text_settings(raw).get("quantization_config")
        if not (declared or self.location.modelslim_description):
            raise LingError(
                f"--quantization is {name!r:.40}, but {self.location.name} is not quantised. Leave "
                "it out, or use --quantize."
            )
        note("Ignoring --quantization: the checkpoint's files say how it is quantised.")

    def assets(self, options: AssetOptions) -> Assets | None:
        """Returns the checkpoint's assets as the options change them, or None if there are none."""
        if options == AssetOptions():
            return None
        assets = read_assets(self.location.folder, self.config, self._chat_format(options))
        sampling = _sampling(assets.sampling, options)
        return replace(assets, template=self._template(options, assets), sampling=sampling)

    def _chat_format(self, options: AssetOptions) -> ChatFormat:
        own = family_of(self.config).chat_format
        syntax = self._parser(
            "--tool-call-parser", options.tool_call_parser, TOOL_CALL_PARSERS, own.tool_syntax
        )
        reasoning = self._parser(
            "--reasoning-parser", options.reasoning_parser, REASONING_PARSERS, own.reasoning
        )
        if (syntax, reasoning) == (own.tool_syntax, own.reasoning):
            return own
        tags = [*own.reply_tags, *(syntax.tags if syntax else ())]
        tags += [reasoning.opening, reasoning.closing] if reasoning else []
        return replace(own, tool_syntax=syntax, reasoning=reasoning, reply_tags=tuple(tags))

    def _parser(
        self, option: str, name: str | None, parsers: Mapping[str, _Parser], own: _Parser | None
    ) -> _Parser | None:
        if name is None:
            return own
        if name not in parsers:
            raise LingError(f"{option} is {name!r:.40}. Give one of {', '.join(parsers)}.")
        if own is not None and parsers[name] != own:
            note(f"Using {option} {name}, which is not this model's own. It needs no such option.")
        if (name == _MARKER_PARSER) != (own == parsers[_MARKER_PARSER]):
            raise LingError(f"{option} {name} cannot read this model's replies. Leave it out.")
        return parsers[name]

    def _template(self, options: AssetOptions, assets: Assets) -> ChatTemplate | None:
        """Returns `--chat-template`, which is a file or else the template's own text."""
        given = options.chat_template
        if given is None:
            return assets.template
        if assets.chat_format.renderer:
            raise LingError("This model's prompts have no template. Leave out --chat-template.")
        folder = self.location.folder
        variables = TokenizerConfig.read(folder).named_tokens
        if not os.path.exists(given) and ("{{" in given or "{%" in given):  # noqa: PTH110
            return ChatTemplate(given, "--chat-template", variables)
        path = Path(given).expanduser()
        # Launch scripts name MODEL/chat_template.jinja, wherever the checkpoint keeps its own.
        own_paths = [(x / "chat_template.jinja").resolve() for x in (folder, Path(self.name))]
        if path.resolve() in own_paths and assets.template and not path.exists():
            note(f"There is no file {given}, so the checkpoint's own template is used.")
            return assets.template
        return ChatTemplate(read_text(path), str(path), variables)


def json_object(option: str, text: str | None) -> dict[str, Any]:
    """Parses an option whose value is a JSON object. It is empty if the option was not given."""
    value = {} if text is None else parse_json(text, option)
    if not isinstance(value, dict):
        raise LingError(f'{option} is {text!r:.60}. Give a JSON object, such as {{"key": 1}}.')
    return value


def _sampling(own: SamplingParams, options: AssetOptions) -> SamplingParams:
    if options.generation_config not in ("auto", "vllm"):
        raise LingError(
            f"--generation-config is {options.generation_config!r:.60}. Give auto or vllm, and "
            "put other settings in --override-generation-config."
        )
    option = "--override-generation-config"
    changes = json_object(option, options.override_generation_config)
    if unknown := [key for key in changes if key not in MODEL_SETTINGS]:
        raise LingError(
            f"{option} cannot set {unknown[0]!r:.40}. It takes {', '.join(MODEL_SETTINGS)}, and "
            "--max-output-tokens limits replies."
        )
    return replace(own if options.generation_config == "auto" else _VLLM_SAMPLING, **changes)
