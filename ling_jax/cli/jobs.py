"""Reads the command line's prompts: a single one, or a text or JSON Lines file of many."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from ling_jax.chat.messages import Message, Tool, check_tools
from ling_jax.errors import LingError
from ling_jax.files import MAX_TEXT_BYTES, decode_text, parse_json, read_text
from ling_jax.images.reading import OpenedImage
from ling_jax.llm.prompts import Conversation, ImagePrompt, Prompt, Thinking
from ling_jax.sampling import SamplingParams

_PROMPT_KEYS = ("prompt", "messages", "token_ids")


@dataclass(frozen=True)
class Job:
    """One prompt to run, with its sampling parameters. `id` is copied to the JSON output."""

    prompt: Prompt
    params: SamplingParams
    origin: str = ""  # the file and line that it came from
    id: JsonValue = None


@dataclass(frozen=True)
class PromptOptions:
    """The options that turn text into a prompt."""

    params: SamplingParams
    raw: bool = False
    system: str | None = None
    tools: list[Tool] | None = None
    thinking: bool | Thinking = Thinking.MODEL_DEFAULT
    effort: str | None = None
    images: Sequence[OpenedImage] = ()

    def opening_message(self, text: str) -> Message:
        """Returns the user's first message, in which the images come before the text."""
        parts = [{"type": "image", "image": image} for image in self.images]
        content = [*parts, {"type": "text", "text": text}] if parts else text
        return {"role": "user", "content": content}

    def raw_prompt(self, prompt: str | list[int]) -> Prompt:
        return ImagePrompt(prompt, self.images) if self.images else prompt

    def conversation(self, messages: list[Message]) -> Conversation:
        """Returns a conversation that starts with the system message, unless it has its own."""
        has_system = bool(messages) and _role(messages[0]) == "system"
        if self.system is not None and not has_system:
            messages = [{"role": "system", "content": self.system}, *messages]
        return Conversation(messages, self.tools, self.thinking, reasoning_effort=self.effort)

    def job(self, text: str, origin: str = "") -> Job:
        """Returns the job for some text, as a raw prompt or as the user's message."""
        if not text.strip() and not (self.raw and text):
            raise LingError("The prompt is empty. Give some text.")
        prompt = self.conversation([self.opening_message(text)])
        return Job(self.raw_prompt(text) if self.raw else prompt, self.params, origin)


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, Mapping) else None


def read_standard_input() -> str:
    """Returns all of standard input, without its last line break."""
    data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_TEXT_BYTES:
        raise LingError(f"Standard input is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Cut it.")
    return decode_text(data, "standard input").removesuffix("\n")


def parse_token_ids(text: str) -> list[int]:
    """Parses ids that are separated by commas or spaces, with or without brackets."""
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"-?[0-9]{1,12}", word) for word in words):
        raise LingError(f"--token-ids is {text!r:.60}. Give whole numbers, such as 5,17,42.")
    return [int(word) for word in words]


def read_tools(path: Path) -> list[Tool]:
    """Reads and checks a JSON list of tools."""
    tools = parse_json(read_text(path), str(path))
    if not isinstance(tools, list):
        raise LingError(f"{path} must hold a JSON list of tools, as in OpenAI's chat API.")
    try:
        check_tools(tools)
    except LingError as error:
        raise LingError(f"{path}: {error}") from None
    return tools


def read_jobs(path: Path, options: PromptOptions) -> list[Job]:
    """Returns a job for each line of a prompt file that is not blank."""
    lines = [(n, line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise LingError(f"{path} has no prompts. Put one on each line.")
    _, first_line = lines[0]
    if not _is_json_lines(path, first_line):
        return [options.job(line, f"{path}:{number}") for number, line in lines]
    jobs = []
    for number, line in lines:
        value = parse_json(line, str(path), number)
        origin = f"{path}:{number}"
        try:
            jobs.append(replace(_json_job(value, options), origin=origin))
        except LingError as error:
            raise LingError(f"{origin}: {error}") from None
    return jobs


def _is_json_lines(path: Path, first_line: str) -> bool:
    """Decides a file's format by its suffix or, if that says nothing, by its first line."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    return suffix != ".txt" and re.match(r'\s*\{\s*"', first_line) is not None


def _json_job(value: Any, options: PromptOptions) -> Job:
    """Returns the job for one line of JSON. The line's own settings override the options."""
    if not isinstance(value, dict):
        value = {"prompt": value}
    value = {key: item for key, item in value.items() if item is not None}
    given = [value[key] for key in _PROMPT_KEYS if key in value]
    if len(given) != 1:
        raise LingError(f"a line needs exactly one of the keys {', '.join(_PROMPT_KEYS)}.")
    own = {field.name: value[field.name] for field in fields(SamplingParams) if field.name in value}
    options = replace(
        options,
        params=replace(options.params, **own),
        tools=value.get("tools", options.tools),
        thinking=value.get("enable_thinking", options.thinking),
        effort=value.get("reasoning_effort", options.effort),
    )
    [prompt] = given
    if isinstance(prompt, str) and "prompt" in value:
        job = options.job(prompt)
    elif isinstance(prompt, list):
        is_chat = "messages" in value or (bool(prompt) and isinstance(prompt[0], dict))
        job = Job(options.conversation(prompt) if is_chat else prompt, options.params)
    else:
        raise LingError("`prompt` must be text, and `messages` or `token_ids` a list.")
    if value.get("tools") and not isinstance(job.prompt, Conversation):
        raise LingError("`tools` need the chat template, which a raw prompt or ids do not use.")
    if isinstance(value.get("id"), float) and not math.isfinite(value["id"]):
        raise LingError("`id` is not finite. Use a string or a number.")
    return replace(job, id=value.get("id"))
