"""Reads the command line's prompts: a single one, or a file of many as text, CSV or JSON."""

import csv
import io
import json
import logging
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from ling_jax.chat.messages import Message, Tool, check_tools
from ling_jax.errors import LingError
from ling_jax.files import MAX_TEXT_BYTES, decode_text, parse_json, read_text
from ling_jax.images.reading import OpenedImage
from ling_jax.llm.prompts import Conversation, ImagePrompt, Prompt, Thinking
from ling_jax.sampling import SamplingParams

logger = logging.getLogger(__name__)
_PROMPT_KEYS = ("prompt", "messages", "token_ids")
_SAMPLING_KEYS = tuple(field.name for field in fields(SamplingParams))
_KEYS = (*_PROMPT_KEYS, *_SAMPLING_KEYS, "id", "tools", "enable_thinking", "reasoning_effort")
_TEXT_COLUMNS = ("prompt", "id", "reasoning_effort", "regex", "grammar")  # the others hold JSON
_MOST_WARNINGS = 10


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
    """Returns a job for each prompt in a file, and warns once of each key that is not used."""
    jobs = []
    unused: dict[str, str] = {}  # where each first occurs
    for origin, value in _records(path, read_text(path)):
        try:
            jobs.append(replace(_json_job(value, options), origin=origin))
        except LingError as error:
            raise LingError(f"{origin}: {error}") from None
        for key in value if isinstance(value, dict) else ():
            if key not in _KEYS:
                unused.setdefault(key, origin)
    if not jobs:
        raise LingError(f"{path} has no prompts. Put one on each line.")
    for key, origin in list(unused.items())[:_MOST_WARNINGS]:
        hint = "".join(f" Did you mean `{x}`?" for x in get_close_matches(key, _KEYS, n=1))
        logger.warning("%s: the key %.60r is not used.%s", origin, key, hint)
    return jobs


def _records(path: Path, text: str) -> Iterator[tuple[str, JsonValue]]:
    """Yields each prompt's place and its JSON. The suffix, or else the start, gives the format."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        yield from _csv_records(path, text)
        return
    is_json = suffix in (".jsonl", ".ndjson", ".json")
    is_json |= suffix != ".txt" and re.match(r'\s*(\[\s*)?\{\s*"', text) is not None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if is_json and lines and _is_one_document(suffix, [line for _, line in lines[:2]]):
        value = parse_json(text, str(path))
        is_many = isinstance(value, list) and not _is_one_prompt(value)
        for number, item in enumerate(value if is_many else [value], 1):
            yield f"{path}, item {number}", item
        return
    for number, line in lines:
        yield f"{path}:{number}", parse_json(line, str(path), number) if is_json else line


def _is_one_document(suffix: str, first_lines: list[str]) -> bool:
    """Returns whether a file is one JSON value, and not one on each line."""
    try:
        json.loads(first_lines[0])
    except (ValueError, RecursionError):
        return suffix not in (".jsonl", ".ndjson") or first_lines[0].strip() in ("[", "{")
    return len(first_lines) == 1 and first_lines[0].lstrip().startswith("[")


def _is_one_prompt(items: list[JsonValue]) -> bool:
    """Returns whether a list holds one prompt's token ids or messages."""
    return bool(items) and (isinstance(items[0], int) or _role(items[0]) is not None)


def _csv_records(path: Path, text: str) -> Iterator[tuple[str, JsonValue]]:
    """Yields each row as an object with the header's keys. Empty cells are left out."""
    header_line = text.lstrip().partition("\n")[0]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=header_line.count)
    csv.field_size_limit(MAX_TEXT_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows = (row for row in reader if any(map(str.strip, row)))
    try:
        header = [name.strip().lower() for name in next(rows, ["prompt"])]
        if not set(header) & set(_PROMPT_KEYS):
            raise LingError(f"{path} has no `prompt` column. Name one so in its first row.")
        for row in rows:
            origin = f"{path}:{reader.line_num}"
            if any(row[len(header) :]):
                raise LingError(
                    f"{origin}: the row has more cells than the header. Put quotes round a prompt "
                    f"that holds {delimiter!r}."
                )
            cells = zip(header, row, strict=False)
            yield origin, {key: _cell_value(key, cell) for key, cell in cells if cell}
    except csv.Error as error:
        raise LingError(f"{path}:{reader.line_num}: invalid CSV ({error}). Correct it.") from None


def _cell_value(key: str, cell: str) -> JsonValue:
    if key in _TEXT_COLUMNS or (key == "stop" and not cell.startswith("[")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
    return cell


def _json_job(value: Any, options: PromptOptions) -> Job:
    """Returns the job for one line of JSON. The line's own settings override the options."""
    if not isinstance(value, dict):
        value = {"prompt": value}
    value = {key: item for key, item in value.items() if item is not None}
    given = [value[key] for key in _PROMPT_KEYS if key in value]
    if len(given) != 1:
        raise LingError(f"a line needs exactly one of the keys {', '.join(_PROMPT_KEYS)}.")
    own = {key: value[key] for key in _SAMPLING_KEYS if key in value}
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
