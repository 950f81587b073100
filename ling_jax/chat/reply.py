"""Splits a reply into reasoning, content and tool calls, however its text is cut into pieces."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ling_jax.chat.detokeniser import unfinished_length
from ling_jax.chat.schema import alternatives, lookup, type_of
from ling_jax.chat.template import Tool, function_of

TOOL_NAME = r"[^\s<]+"
# Strings are written raw, so a value may quote any tag. Only one that another follows closes it.
_ARGUMENT = re.compile(
    r"\s*<arg_key>((?:(?!</?arg_).)*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
    re.DOTALL,
)
Section = Literal["reasoning", "content", "call"]
# A tool call may open while the reasoning is still open, and then closes it.
_TRANSITIONS: dict[Section, dict[str, Section]] = {
    "reasoning": {"</think>": "content", "<tool_call>": "call"},
    "content": {"<tool_call>": "call"},
    "call": {"</tool_call>": "content"},
}
_WITHOUT_CALLS: dict[Section, dict[str, Section]] = {
    "reasoning": {"</think>": "content"},
    "content": {},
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

    def __init__(
        self, thinking: bool, tools: Sequence[Tool] | None = None, may_call: bool = True
    ) -> None:
        """`thinking` says whether the prompt ended with the reasoning open."""
        self.section: Section = "reasoning" if thinking else "content"
        self._tools, self._transitions = tools or (), _TRANSITIONS if may_call else _WITHOUT_CALLS
        self._held = ""
        self._started: set[Section] = set()

    def push(self, piece: str) -> list[Text | ToolCall]:
        self._held += piece
        parts: list[Text | ToolCall] = []
        while True:
            tags = self._transitions[self.section]
            found = [(at, tag) for tag in tags if (at := self._find(tag)) >= 0]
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

    def _find(self, tag: str) -> int:
        """Its first place outside an argument's value, or -1."""
        held, at = self._held, self._held.find(tag)
        while self.section == "call" and at >= 0 and _is_in_value(held[:at]):
            at = held.find(tag, at + 1)
        return at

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
        is_whole = re.fullmatch(TOOL_NAME, name) and not text[position:].strip()
        return ToolCall(name, arguments) if is_whole else None

    def _types(self, name: str, key: str) -> set[str]:
        for tool in self._tools:
            if (function := function_of(tool)).get("name") == name:
                root = function.get("parameters")
                schemas = (lookup(x, "properties", key) for x in alternatives(root, root))
                return {str(x.get("type")) for each in schemas for x in alternatives(each, root)}
        return set()


def _is_in_value(call: str) -> bool:
    return call.rfind("<arg_value>") > call.rfind("</arg_value>")


def _typed(text: str, types: set[str]) -> Any:
    """Templates write strings raw and all else as JSON, so only the schema tells "2" from 2."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    kind = type_of(value)
    is_allowed = kind in types or (type(value) is int and "integer" in types)
    return text if "string" in types and (kind == "string" or not is_allowed) else value
