"""Tool calls written as elements, as Kimi K3 writes them.

Each argument states its own type. A string is raw, and any other value is JSON. In the notation
of `ling_jax.chat.elements`:

    [tools][call tool="add" index="1"][argument key="a" type="number"]1[/argument][/call][/tools]
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from ling_jax.chat.elements import (
    CLOSE,
    OPEN,
    SEPARATOR,
    closing_tag,
    escape,
    opening_tag,
    unescape,
)
from ling_jax.chat.lark import Rules, literal
from ling_jax.chat.markers import undisguised
from ling_jax.chat.messages import Function, Tool
from ling_jax.chat.schema import Schema, alternatives, load_strict_json
from ling_jax.chat.tool_calls.raw_grammar import (
    declared_arguments,
    define_json_value,
    string_expression,
)
from ling_jax.chat.tool_calls.raw_stream import RawStream, ValueEnding
from ling_jax.chat.tool_calls.streaming import ArgumentStream, CallStart
from ling_jax.chat.tool_calls.syntax import ToolCall, ToolSyntax

_TYPES = ("string", "number", "boolean", "null", "object", "array")
_ATTRIBUTE = re.compile(r'\s(\w+)="([^"]*)"')
_ATTRIBUTES = rf'(?P<attributes>(?:\s+\w+="[^"]*")*)\s*{re.escape(SEPARATOR)}'
_CALL_HEAD = re.compile(_ATTRIBUTES)
_ARGUMENT_HEAD = re.compile(rf"\s*{re.escape(OPEN)}argument{_ATTRIBUTES}")
_CHILD = re.compile(
    rf"\s*{re.escape(OPEN)}(?P<tag>argument|json){_ATTRIBUTES}"
    rf"(?P<value>.*?){re.escape(CLOSE)}(?P=tag){re.escape(SEPARATOR)}",
    re.DOTALL,
)


@dataclass(frozen=True)
class ElementSyntax(ToolSyntax):
    """The syntax whose body is a call's attributes and then an element for each argument."""

    opening = f"{OPEN}call"
    closing = closing_tag("call")
    section_opening = opening_tag("tools")
    section_closing = closing_tag("tools")

    def is_inside_value(self, body: str) -> bool:
        return False  # a value that quotes a tag spells it with ordinary tokens

    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        head = _CALL_HEAD.match(body)
        if not head:
            return None
        arguments = {}
        position = head.end()
        while child := _CHILD.match(body, position):
            given = _read_child(child)
            if given is None:
                return None
            arguments.update(given)
            position = child.end()
        name = _attributes(head).get("tool")
        if not name or body[position:].strip():
            return None
        return ToolCall(name, arguments)

    def stream(self, tools: Sequence[Tool]) -> ArgumentStream:
        return _ElementStream(tools, ValueEnding((closing_tag("argument"),)))

    def write_rule(self, function: Function, rules: Rules) -> str:
        """The rule takes the arguments in the schema's order, each with its true type."""
        root = function.get("parameters")
        head = literal(f' tool="{escape(function["name"])}" index="')
        index = rules.define("INDEX", '/[1-9][0-9]{0,2}"/')
        terms = [head, index, SEPARATOR]
        for key, schema, is_required in declared_arguments(function):
            choices = []
            for kind, value in _typed_values(schema, root, rules):
                attributes = literal(f'argument key="{escape(key)}" type="{kind}"')
                choices.append(f"{attributes} {SEPARATOR} {value}")
            argument = f"({OPEN} ({' | '.join(choices)}) {rules.tag(closing_tag('argument'))})"
            terms.append(argument if is_required else f"{argument}?")
        terms.append(rules.tag(self.closing))
        return " ".join(terms)


class _ElementStream(RawStream):
    """Streams `argument` elements, each of which states its own type."""

    def _read_head(self) -> CallStart | None:
        head = self._consume(_CALL_HEAD)
        return CallStart(_attributes(head).get("tool", "")) if head else None

    def _read_key(self) -> tuple[str, bool] | None:
        head = self._consume(_ARGUMENT_HEAD)
        if head is None:
            return None
        attributes = _attributes(head)
        return attributes.get("key", ""), attributes.get("type", "string") == "string"

    def _read_value(self, key: str, text: str) -> JsonValue:
        return _json_or_text(text)


def _json_or_text(text: str) -> JsonValue:
    try:
        return load_strict_json(text)
    except ValueError:
        return text


def _attributes(match: re.Match[str]) -> dict[str, str]:
    pairs = _ATTRIBUTE.findall(undisguised(match["attributes"]))
    return {key: unescape(value) for key, value in pairs}


def _read_child(child: re.Match[str]) -> dict[str, JsonValue] | None:
    """Returns the one argument of an `argument`, all those of a `json`, or None if malformed."""
    attributes = _attributes(child)
    text = undisguised(child["value"])
    value = text if attributes.get("type", "string") == "string" else _json_or_text(text)
    if child["tag"] == "json":
        return value if isinstance(value, dict) else None
    return {attributes["key"]: value} if "key" in attributes else None


def _typed_values(schema: Schema, root: Schema | None, rules: Rules) -> list[tuple[str, str]]:
    """Returns each `type` that an argument may state, with an expression for its values."""
    options: list[Schema] = []
    for option in alternatives(schema, root):
        options += [option] if "type" in option else [{**option, "type": x} for x in _TYPES]
    values: dict[str, list[str]] = {}
    for option in options:
        kind = "number" if option["type"] == "integer" else str(option["type"])
        if kind != "string":
            value = define_json_value(option, root, rules)
        elif "const" in option:
            value = literal(option["const"])
        else:
            value = rules.define("STRING", string_expression(option, "ANY"))
        values.setdefault(kind, []).append(value)
    return [(kind, f"({' | '.join(expressions)})") for kind, expressions in values.items()]
