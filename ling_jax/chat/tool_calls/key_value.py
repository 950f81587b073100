"""Tool calls written as a name and key-value pairs, as Ling-3.0 writes them.

A string is written raw and any other value as JSON, so only the tool's schema tells "1" from 1:

    <tool_call>add
    <arg_key>a</arg_key>
    <arg_value>1</arg_value>
    </tool_call>
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from ling_jax.chat.lark import Rules, literal, text_without
from ling_jax.chat.messages import Function, Tool, function_of
from ling_jax.chat.schema import Schema, alternatives, listed, load_strict_json, lookup, type_of
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.errors import LingError

_TOOL_NAME = re.compile(r"[^\s<]+")
# A raw string may quote any tag, so a value ends only where a key or the body's end follows.
_ARGUMENT = re.compile(
    r"\s*<arg_key>(?P<key>(?:(?!</?arg_).)*)</arg_key>"
    r"\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
    re.DOTALL,
)
_RAW_STRING = text_without("</arg_value>", "</tool_call>")
_UNENFORCED = frozenset({"not", "if", "dependentRequired", "minProperties", "maxProperties"})
_ANNOTATIONS = frozenset({"title", "description", "default", "examples"})


@dataclass(frozen=True)
class KeyValueSyntax:
    """The `ToolSyntax` whose body is a name, then an `<arg_key>` and `<arg_value>` for each."""

    opening = "<tool_call>"
    closing = "</tool_call>"

    def is_inside_value(self, body: str) -> bool:
        return body.rfind("<arg_value>") > body.rfind("</arg_value>")

    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        head = body.partition("<arg_key>")[0]
        name = head.strip()
        position = len(head)
        arguments = {}
        while match := _ARGUMENT.match(body, position):
            key = match["key"].strip()
            arguments[key] = _read_value(match["value"], _allowed_types(tools, name, key))
            position = match.end()
        if not _TOOL_NAME.fullmatch(name) or body[position:].strip():
            return None
        return ToolCall(name, arguments)

    def write_rule(self, function: Function, rules: Rules) -> str:
        """The rule has the template's spacing, and takes the arguments in the schema's order."""
        name = function["name"]
        root = function.get("parameters")
        options = alternatives(root, root)
        if len(options) != 1 or not _TOOL_NAME.fullmatch(name):
            raise LingError(
                f"Calls of {name!r:.60} cannot be enforced. Give it a name with no spaces, and "
                "one object for its parameters."
            )
        [parameters] = options
        _check_keywords(parameters)
        required = listed(parameters, "required")
        terms = [literal(f"{name}\n")]
        for key, schema in _properties(parameters).items():
            head = literal(f"<arg_key>{key}</arg_key>\n<arg_value>")
            values = " | ".join(_value_expressions(schema, root, rules))
            argument = f"({head} ({values}))"
            terms.append(argument if key in required else f"{argument}?")
        terms.append(literal(f"\n{self.closing}"))
        return " ".join(terms)


def _allowed_types(tools: Sequence[Tool], name: str, key: str) -> set[str]:
    """Returns the JSON types that the named tool's schema allows for one argument."""
    for function in map(function_of, tools):
        if function.get("name") == name:
            root = function.get("parameters")
            schemas = [lookup(option, "properties", key) for option in alternatives(root, root)]
            options = [option for schema in schemas for option in alternatives(schema, root)]
            return {str(option.get("type")) for option in options}
    return set()


def _read_value(text: str, types: set[str]) -> JsonValue:
    """Reads a value as JSON, unless it is not JSON or the allowed types make it a string."""
    try:
        value = load_strict_json(text)
    except ValueError:
        return text
    kind = type_of(value)
    is_allowed = kind in types or (type(value) is int and "integer" in types)
    if "string" in types and (kind == "string" or not is_allowed):
        return text
    return value


def _properties(parameters: Schema) -> dict[str, Any]:
    """Returns each argument's schema. A required argument that has none may take any value."""
    declared = parameters.get("properties")
    properties = dict(declared) if isinstance(declared, Mapping) else {}
    for key in listed(parameters, "required"):
        if isinstance(key, str):
            properties.setdefault(key, {})
    return properties


def _value_expressions(schema: Any, root: Any, rules: Rules) -> list[str]:
    """Returns an expression for each way to write an argument's value and its closing tag."""

    def as_json(option: Schema) -> str:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f'{rules.define_json({**definitions, **option})} "</arg_value>"'

    def as_string(expression: str) -> str:
        return rules.define("STRING", f'({expression}) "</arg_value>"')

    options = alternatives(schema, root)
    strings = [option for option in options if _is_string(option)]
    if not strings:
        return [as_json(schema)]
    patterns = [_string_expression(option) for option in strings if "const" not in option]
    if _RAW_STRING in patterns:
        # A free string matches every other option too, and the lexer could not tell them apart.
        return [as_string(_RAW_STRING)]
    constants = [option["const"] for option in strings if "const" in option]
    return [
        *(as_string(pattern) for pattern in patterns),
        *(literal(f"{constant}</arg_value>") for constant in constants),
        *(as_json(option) for option in options if not _is_string(option)),
    ]


def _is_string(schema: Schema) -> bool:
    """A schema that constrains nothing counts as a string, since a raw string can be any text."""
    return schema.get("type") == "string" or schema.keys() <= _ANNOTATIONS


def _check_keywords(schema: Schema) -> None:
    if found := sorted(_UNENFORCED & schema.keys()):
        raise LingError(f"`{found[0]}` cannot be enforced in a tool's parameters. Leave it out.")


def _string_expression(schema: Schema) -> str:
    """Returns a terminal expression for the raw strings of the schema's length and pattern."""
    _check_keywords(schema)
    terms = [_RAW_STRING]
    bounds = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    if not re.fullmatch(r"\d{1,6},\d{0,6}", bounds):
        raise LingError("minLength and maxLength must be whole numbers below a million.")
    if bounds != "0,":
        terms.append(f"/(?s:.{{{bounds}}})/")
    pattern = schema.get("pattern")
    if isinstance(pattern, str):
        terms.append(_pattern_expression(pattern))
    return " & ".join(terms)


def _pattern_expression(pattern: str) -> str:
    """Translates a schema's pattern, which may match anywhere, to one that matches a whole text."""

    def escape(match: re.Match[str]) -> str:
        # Written as codes, a slash or a line break cannot end the expression and go on as grammar.
        return f"\\x{ord(match[1]):02x}" if match[1] else match[0]

    before = "" if pattern.startswith("^") else "ANY"
    after = "" if pattern.endswith("$") else "ANY"
    body = pattern.removeprefix("^").removesuffix("$")
    body = re.sub(r"\\?([/\n\r])|\\.|\\$", escape, body)
    return f"({before} /(?:{body})/ {after})"
