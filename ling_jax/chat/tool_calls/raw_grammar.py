"""Writes the grammar of arguments that come one by one, with their strings raw."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ling_jax.chat.lark import Rules, literal
from ling_jax.chat.messages import Function
from ling_jax.chat.schema import Schema, alternatives, listed, type_of
from ling_jax.chat.tool_calls.raw_values import Spellings
from ling_jax.errors import LingError

_UNENFORCED = frozenset({"not", "if", "dependentRequired", "minProperties", "maxProperties"})
_ANNOTATIONS = frozenset({"title", "description", "default", "examples"})


class Argument(NamedTuple):
    """One of the arguments that a tool declares."""

    key: str
    schema: Schema
    is_required: bool


def declared_arguments(function: Function) -> list[Argument]:
    """Returns a tool's arguments in order. A required one with no schema may take any value."""
    root = function.get("parameters")
    options = alternatives(root, root)
    if len(options) != 1:
        raise LingError("Its calls cannot be enforced. Give it one object for its parameters.")
    [parameters] = options
    _check_keywords(parameters)
    declared = parameters.get("properties")
    properties = dict(declared) if isinstance(declared, Mapping) else {}
    required = listed(parameters, "required")
    for key in required:
        if isinstance(key, str):
            properties.setdefault(key, {})
    return [
        Argument(str(key), schema if isinstance(schema, Mapping) else {}, key in required)
        for key, schema in properties.items()
        if schema is not False
    ]


def define_json_value(schema: Schema, root: Any, rules: Rules) -> str:
    """Defines an argument's JSON, whose schema may refer to the definitions in `root`."""
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in (root or ())}
    return rules.define_json({**definitions, **schema})


def value_expressions(
    schema: Schema,
    root: Schema | None,
    rules: Rules,
    raw_string: str,
    closing: str,
    spellings: Spellings,
) -> list[str]:
    """Returns an expression for each way to write an argument's value and then `closing`.

    `raw_string` is a terminal expression for the strings that can be read back.
    """

    def as_json(option: Schema) -> str:
        return f"{define_json_value(option, root, rules)} {literal(closing)}"

    def as_string(expression: str) -> str:
        return rules.define("STRING", f"({expression}) {literal(closing)}")

    options = alternatives(schema, root)
    strings = [option for option in options if _is_string(option)]
    respelt = [
        literal(spelling + closing)
        for spelling, written in spellings.items()
        if any(_admits(option, json.loads(written)) for option in options)
    ]
    if not strings:
        return [as_json(schema), *respelt]
    patterns = [string_expression(x, raw_string) for x in strings if "const" not in x]
    if raw_string in patterns:
        # A free string matches every other option too, and the lexer could not tell them apart.
        return [as_string(raw_string)]
    constants = [option["const"] for option in strings if "const" in option]
    return [
        *(as_string(pattern) for pattern in patterns),
        *(literal(f"{constant}{closing}") for constant in constants),
        *(as_json(option) for option in options if not _is_string(option)),
        *respelt,
    ]


def _admits(option: Schema, value: bool | None) -> bool:
    return option.get("type") == type_of(value) and option.get("const", value) is value


def _is_string(schema: Schema) -> bool:
    """A schema that constrains nothing counts as a string, since a raw string can be any text."""
    return schema.get("type") == "string" or schema.keys() <= _ANNOTATIONS


def _check_keywords(schema: Schema) -> None:
    if found := sorted(_UNENFORCED & schema.keys()):
        raise LingError(f"`{found[0]}` cannot be enforced in a tool's parameters. Leave it out.")


def string_expression(schema: Schema, raw_string: str) -> str:
    """Returns a terminal expression for each `raw_string` of the schema's length and pattern."""
    _check_keywords(schema)
    terms = [raw_string]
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
