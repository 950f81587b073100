"""Splits a reply into reasoning, content and tool calls, however its text is cut into pieces."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ling_jax.chat.detokeniser import unfinished_length
from ling_jax.chat.template import Tool

_ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
Section = Literal["reasoning", "content", "call"]
# A tool call may open while the reasoning is still open, and then closes it.
_TRANSITIONS: dict[Section, dict[str, Section]] = {
    "reasoning": {"</think>": "content", "<tool_call>": "call"},
    "content": {"<tool_call>": "call"},
    "call": {"</tool_call>": "content"},
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Text:
    section: Section
    text: str


class ReplyParser:
    """White space around each section is dropped. A broken tool call is given back as content."""

    def __init__(self, thinking: bool, tools: Sequence[Tool] | None = None) -> None:
        """`thinking` says whether the prompt ended with the reasoning open."""
        self.section: Section = "reasoning" if thinking else "content"
        self._tools = tools or ()
        self._held = ""
        self._started: set[Section] = set()

    def push(self, piece: str) -> list[Text | ToolCall]:
        self._held += piece
        parts: list[Text | ToolCall] = []
        while True:
            tags = _TRANSITIONS[self.section]
            found = [(at, tag) for tag in tags if (at := self._held.find(tag)) >= 0]
            if not found:
                break
            at, tag = min(found)
            before, self._held = self._held[:at], self._held[at + len(tag) :]
            if self.section != "call":
                parts += self._text(before.rstrip())
            elif call := self._call(before):
                parts.append(call)
            else:
                parts += self._text(f"<tool_call>{before}{tag}")
            self.section = tags[tag]
        if self.section != "call":
            safe = self._held[
                : len(self._held) - unfinished_length(self._held, list(tags))
            ].rstrip()
            self._held = self._held[len(safe) :]
            parts += self._text(safe)
        return parts

    def finish(self) -> list[Text | ToolCall]:
        opening = "<tool_call>" if self.section == "call" else ""
        return list(self._text((opening + self._held).rstrip()))

    def _text(self, text: str) -> Iterator[Text]:
        section: Section = "reasoning" if self.section == "reasoning" else "content"
        text = text if section in self._started else text.lstrip()
        if text:
            self._started.add(section)
            yield Text(section, text)

    def _call(self, text: str) -> ToolCall | None:
        name, arguments = text.partition("<arg_key>")[0], {}
        position, name = len(name), name.strip()
        while match := _ARGUMENT.match(text, position):
            key, position = match[1].strip(), match.end()
            arguments[key] = _typed(match[2], self._schema(name, key))
        is_whole = re.fullmatch(r"[^\s<]+", name) and not text[position:].strip()
        return ToolCall(name, arguments) if is_whole else None

    def _schema(self, name: str, key: str) -> Any:
        for tool in self._tools:
            function = tool.get("function", tool)
            if function.get("name") == name:
                return _lookup(function, "parameters", "properties", key)
        return None


def _lookup(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _allows_string(schema: Any) -> bool:
    kind, values = _lookup(schema, "type"), _lookup(schema, "enum")
    options = _lookup(schema, "anyOf") or _lookup(schema, "oneOf")
    return (
        "string" in (kind if isinstance(kind, list) else [kind])
        or (isinstance(values, list) and any(isinstance(value, str) for value in values))
        or (isinstance(options, list) and any(map(_allows_string, options)))
    )


def _typed(text: str, schema: Any) -> Any:
    """Templates write strings raw and all else as JSON, so only the schema tells "2" from 2."""
    if _allows_string(schema):
        return text
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value
