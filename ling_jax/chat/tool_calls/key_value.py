"""Tool calls written as a name and key-value pairs, as Ling-3.0 writes them.

A string is written raw and any other value as JSON, so only the tool's schema tells "1" from 1:

    <tool_call>add
    <arg_key>a</arg_key>
    <arg_value>1</arg_value>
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

_TOOL_NAME = re.compile(r"[^\s<]+")
_HEAD = re.compile(r"\s*(?P<name>[^\s<]+)\s*(?=<arg_key>)")
_KEY = re.compile(r"\s*<arg_key>(?P<key>(?:(?!</?arg_).)*)</arg_key>\s*<arg_value>", re.DOTALL)
# A raw string may quote any tag, so a value ends only where a key or the body's end follows.
_ARGUMENT = re.compile(
    rf"{_KEY.pattern}(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
    re.DOTALL,
)
_RAW_STRING = text_without("</arg_value>", "</tool_call>")


@dataclass(frozen=True)
class KeyValueSyntax(ToolSyntax):
    """The syntax whose body is a name, then an `<arg_key>` and `<arg_value>` for each."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    inner_tags = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    prose_start = re.compile(r"""\s*+(?:[<,;:`'")]|[^\s<]++\s++[^<])""")  # a name is one word
    value_opening = "</arg_key><arg_value>"

    def is_inside_value(self, body: str) -> bool:
        return "</arg_key>" in body and body.rfind("<arg_value>") > body.rfind("</arg_value>")

    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        head = body.partition("<arg_key>")[0]
        name = head.strip()
        position = len(head)
        written = {}
        while match := _ARGUMENT.match(body, position):
            written[match["key"].strip()] = match["value"]
            position = match.end()
        if not _TOOL_NAME.fullmatch(name) or body[position:].strip():
            return None
        return ToolCall(name, ArgumentReader(name, tools, spellings={}).read(written))

    def stream(self, tools: Sequence[Tool]) -> ArgumentStream:
        ending = ValueEnding(("</arg_value>",), next_key="<arg_key>")
        return SchemaTypedStream(tools, _HEAD, _KEY, ending, spellings={})

    def write_rule(self, function: Function, rules: Rules) -> str:
        """The rule has the template's spacing, and takes the arguments in the schema's order."""
        name = function["name"]
        root = function.get("parameters")
        if not _TOOL_NAME.fullmatch(name):
            raise LingError("Its calls cannot be enforced. Give it a name with no spaces.")
        terms = [literal(f"{name}\n")]
        for key, schema, is_required in declared_arguments(function):
            head = literal(f"<arg_key>{key}</arg_key>\n<arg_value>")
            values = value_expressions(schema, root, rules, _RAW_STRING, "</arg_value>", {})
            argument = f"({head} ({' | '.join(values)}))"
            terms.append(argument if is_required else f"{argument}?")
        terms.append(literal(f"\n{self.closing}"))
        return " ".join(terms)
