"""Tool calls written as JSON objects, as Qwen3, Qwen3-Next and Ling-2.6 write them.

A call of `add` with one argument looks like this:

    <tool_call>
    {"name": "add", "arguments": {"a": 1}}
    </tool_call>
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ling_jax.chat.lark import Rules, literal
from ling_jax.chat.messages import Function, Tool
from ling_jax.chat.schema import load_strict_json
from ling_jax.chat.tool_calls.streaming import ArgumentStream, JsonStream
from ling_jax.chat.tool_calls.syntax import ToolCall, ToolSyntax
from ling_jax.errors import LingError

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')
_EVERY_STRING_CLOSED = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*+', re.DOTALL)


@dataclass(frozen=True)
class JsonSyntax(ToolSyntax):
    """The syntax whose body is an object with the keys `name` and `arguments`."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    body_start = '\n{"name"'
    prose_start = re.compile(r"\s*+[^{]")
    value_opening = '"'

    def is_inside_value(self, body: str) -> bool:
        return is_inside_string(body)

    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        try:
            call = load_strict_json(body)
            # Under any other key, the model's arguments would be lost without a sign.
            if not isinstance(call, dict) or call.keys() - {"name", "arguments"}:
                return None
            arguments = call.get("arguments", {})
            if isinstance(arguments, str):  # models sometimes quote them, as OpenAI's API does
                arguments = load_strict_json(arguments)
        except ValueError:
            return None
        name = call.get("name")
        if not name or not isinstance(name, str) or not isinstance(arguments, dict):
            return None
        return ToolCall(name, arguments)

    def stream(self, tools: Sequence[Tool]) -> ArgumentStream:
        return JsonStream(tools, _HEAD)

    def write_rule(self, function: Function, rules: Rules) -> str:
        quoted_name = json.dumps(function["name"], ensure_ascii=False)
        head = literal(f'\n{{"name": {quoted_name}, "arguments": ')
        tail = literal(f"}}\n{self.closing}")
        return f"{head} {define_arguments(function, rules)} {tail}"


def is_inside_string(text: str) -> bool:
    """Returns whether unfinished JSON ends inside a string."""
    return not _EVERY_STRING_CLOSED.fullmatch(text)


def define_arguments(function: Function, rules: Rules) -> str:
    """Defines a tool's arguments as one JSON object, and returns the rule's name."""
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise LingError("Its calls cannot be enforced. Give it an object for its parameters.")
    return rules.define_json({**parameters, "type": "object"})
