"""Tool calls written as XML-like tags, as Qwen3.5 writes them.

Values are not quoted, so only the tool's schema tells "1" from 1:

    <tool_call>
    <function=add>
    <parameter=a>
    1
    </parameter>
    </function>
    </tool_call>
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ling_jax.chat.lark import Rules, literal, text_without
from ling_jax.chat.messages import Function, Tool
from ling_jax.chat.tool_calls.raw_grammar import declared_arguments, value_expressions
from ling_jax.chat.tool_calls.raw_stream import SchemaTypedStream, ValueEnding
from ling_jax.chat.tool_calls.raw_values import ArgumentReader
from ling_jax.chat.tool_calls.streaming import ArgumentStream
from ling_jax.chat.tool_calls.syntax import ToolCall, ToolSyntax
from ling_jax.errors import LingError

_NAME = re.compile(r"[^\s<>](?:[^\n<>]*[^\s<>])?")
_HEAD = re.compile(r"\s*<function=(?P<name>[^<>]*)>")
_KEY = re.compile(r"\s*<parameter=(?P<key>[^<>]*)>(?:\n|(?=[^\n]))")
_FUNCTION = re.compile(rf"{_HEAD.pattern}(?P<arguments>.*)</function>\s*", re.DOTALL)
# A raw string may quote any tag, so a value ends only where a parameter or the end follows.
_ARGUMENT = re.compile(
    rf"{_KEY.pattern}(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
    re.DOTALL,
)
_RAW_STRING = text_without("</parameter>", "</tool_call>")
# The template writes these three values with Python's `str`, so the model writes them so too.
_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class XmlSyntax(ToolSyntax):
    """The syntax whose body is a `<function=...>` with a `<parameter=...>` for each argument."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    body_start = "\n<function="
    prose_start = re.compile(r"\s*+[^<]")
    value_opening = "<parameter="

    def is_inside_value(self, body: str) -> bool:
        opened = body.rfind("<parameter=")
        is_at_a_tag = body.rstrip().endswith(("</parameter>", "</function>"))
        return opened > body.rfind("</parameter>") or (opened >= 0 and not is_at_a_tag)

    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        function = _FUNCTION.fullmatch(body)
        if not function:
            return None
        name = function["name"].strip()
        arguments = function["arguments"]
        position = 0
        written = {}
        while match := _ARGUMENT.match(arguments, position):
            written[match["key"].strip()] = match["value"]
            position = match.end()
        if not name or arguments[position:].strip():
            return None
        return ToolCall(name, ArgumentReader(name, tools, _PYTHON_SPELLINGS).read(written))

    def stream(self, tools: Sequence[Tool]) -> ArgumentStream:
        ending = ValueEnding(("\n</parameter>", "</parameter>"), "<parameter=", "</function>")
        return SchemaTypedStream(tools, _HEAD, _KEY, ending, _PYTHON_SPELLINGS)

    def write_rule(self, function: Function, rules: Rules) -> str:
        """The rule has the template's spacing, and takes the arguments in the schema's order."""
        root = function.get("parameters")
        terms = [literal(f"\n<function={_checked(function['name'])}>\n")]
        for key, schema, is_required in declared_arguments(function):
            head = literal(f"<parameter={_checked(key)}>\n")
            values = value_expressions(
                schema, root, rules, _RAW_STRING, "\n</parameter>\n", _PYTHON_SPELLINGS
            )
            argument = f"({head} ({' | '.join(values)}))"
            terms.append(argument if is_required else f"{argument}?")
        terms.append(literal(f"</function>\n{self.closing}"))
        return " ".join(terms)


def _checked(name: str) -> str:
    """Returns a tool's or an argument's name, if a tag can hold it."""
    if not _NAME.fullmatch(name):
        raise LingError(
            f"Calls cannot be enforced with the name {name!r:.60}. Give one with no angle "
            "brackets, line breaks or outer spaces."
        )
    return name
