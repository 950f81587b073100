"""Splits a reply into reasoning, content and tool calls, however its text is cut into pieces."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ling_jax.chat.detokeniser import unfinished_length
from ling_jax.chat.template import Tool

_ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_JSON_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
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
            arguments[key] = _typed(match[2], self._types(name, key))
        is_whole = re.fullmatch(r"[^\s<]+", name) and not text[position:].strip()
        return ToolCall(name, arguments) if is_whole else None

    def _types(self, name: str, key: str) -> set[str]:
        for tool in self._tools:
            function = tool.get("function", tool)
            if function.get("name") == name:
                root = function.get("parameters")
                return _json_types(_lookup(root, "properties", key), root)
        return set()


def _lookup(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _json_types(schema: Any, root: Any, followed: set[str] | None = None) -> set[str]:
    """The types that a JSON Schema mentions for a value. `followed` holds the references seen."""
    if not isinstance(schema, Mapping):
        return set()

    def listed(key: str) -> list[Any]:
        return list(schema[key]) if isinstance(schema.get(key), list | tuple) else []

    followed = set() if followed is None else followed
    found = {str(kind) for kind in listed("type") or [schema.get("type")] if kind}
    found |= {_JSON_TYPES.get(type(x), "number") for x in listed("enum")}
    found |= {_JSON_TYPES.get(type(schema["const"]), "number")} if "const" in schema else set()
    options = [*listed("anyOf"), *listed("oneOf"), *listed("allOf")]
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        options.append(_lookup(root, *reference.split("/")[1:]))
    return found.union(*(_json_types(option, root, followed) for option in options))


def _typed(text: str, types: set[str]) -> Any:
    """Templates write strings raw and all else as JSON, so only the schema tells "2" from 2."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    kind = _JSON_TYPES.get(type(value), "number")
    is_allowed = kind in types or (type(value) is int and "integer" in types)
    return text if "string" in types and (kind == "string" or not is_allowed) else value
