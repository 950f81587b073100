"""Tool calls written in a section of their own, as Kimi K2 and Kimi-Linear write them.

A call's id holds its tool's name and its number in the conversation. Without the line breaks:

    <|tool_calls_section_begin|>
    <|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>
    <|tool_calls_section_end|>
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from ling_jax.chat.lark import Rules, literal
from ling_jax.chat.messages import Function, Message, Tool
from ling_jax.chat.schema import load_strict_json
from ling_jax.chat.tool_calls.json_object import define_arguments, is_inside_string
from ling_jax.chat.tool_calls.streaming import ArgumentStream, JsonStream
from ling_jax.chat.tool_calls.syntax import ToolCall, ToolSyntax

_ARGUMENTS_TAG = "<|tool_call_argument_begin|>"
_CALL_ID = re.compile(r"(?:functions\.)?(?P<name>.+):[0-9]+", re.DOTALL)
_HEAD = re.compile(
    rf"\s*(?P<id>(?:functions\.)?(?P<name>[^\s<]+):[0-9]+)\s*{re.escape(_ARGUMENTS_TAG)}\s*(?=\{{)"
)


@dataclass(frozen=True)
class SectionSyntax(ToolSyntax):
    """The syntax whose body is a call's id and then its arguments as a JSON object."""

    opening = "<|tool_call_begin|>"
    closing = "<|tool_call_end|>"
    section_opening = "<|tool_calls_section_begin|>"
    section_closing = "<|tool_calls_section_end|>"
    inner_tags = (_ARGUMENTS_TAG,)
    value_opening = f'{_ARGUMENTS_TAG}"'

    def is_inside_value(self, body: str) -> bool:
        _, _, arguments = body.partition(_ARGUMENTS_TAG)
        return is_inside_string(arguments)

    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        head, tag, written = body.partition(_ARGUMENTS_TAG)
        call_id = _CALL_ID.fullmatch(head.strip())
        try:
            arguments = load_strict_json(written.strip() or "{}")
        except ValueError:
            return None
        if not call_id or not tag or not isinstance(arguments, dict):
            return None
        return ToolCall(call_id["name"], arguments, call_id[0])

    def stream(self, tools: Sequence[Tool]) -> ArgumentStream:
        return JsonStream(tools, _HEAD)

    def write_rule(self, function: Function, rules: Rules) -> str:
        head = literal(f"functions.{function['name']}:")
        number = rules.define("NUMBER", f"/0|[1-9][0-9]{{0,3}}/ {literal(_ARGUMENTS_TAG)}")
        return f"{head} {number} {define_arguments(function, rules)} {literal(self.closing)}"


CALL_TAGS = SectionSyntax().tags


def with_native_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Gives each call in a history, and its result, an id of the form that the model writes.

    The template writes a call's id and not its name. An id from another server, such as
    `call_7f3a`, would hide which tool was called, and the model would copy its form.
    """
    numbers = count()
    awaited: list[tuple[object, str]] = []  # the given and native ids of calls with no result yet
    renamed: list[Message] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            awaited = [(call.get("id"), _native_id(call, next(numbers))) for call in calls]
            calls = [{**call, "id": new} for call, (_, new) in zip(calls, awaited, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            wanted = message.get("tool_call_id")
            answered = next((ids for ids in awaited if wanted is None or wanted == ids[0]), None)
            if answered:
                awaited.remove(answered)
                message = {**message, "tool_call_id": answered[1]}
        renamed.append(message)
    return renamed


def _native_id(call: Message, number: int) -> str:
    prefix = f"functions.{call['function']['name']}:"
    given = str(call.get("id"))
    is_native = given.startswith(prefix) and given.removeprefix(prefix).isdecimal()
    return given if is_native else f"{prefix}{number}"
