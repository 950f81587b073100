"""Writes the grammar of a reply that must be JSON of a schema, or valid tool calls."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ling_jax.chat.reply import TOOL_NAME
from ling_jax.chat.schema import Schema, alternatives, listed, lookup
from ling_jax.chat.template import Tool, function_of
from ling_jax.errors import LingError

# With free white space, a model that has lost its way can write it for ever.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}
# The lexer cannot back up, so free text and the tag that ends it must be one terminal.
_TERMINALS = r"""
ANY: /(?s:.*)/
GAP: /[ \n]{0,2}/
THOUGHT: ANY & ~(ANY ("</think>" | "<tool_call>") ANY)
PROSE: ANY & ~(ANY "<tool_call>" ANY)
RAW: ANY & ~(ANY ("</arg_value>" | "</tool_call>") ANY)
REASONING: THOUGHT "</think>"
REASONING_INTO_CALL: THOUGHT "<tool_call>"
PROSE_INTO_CALL: PROSE "<tool_call>"
OPEN_CALL: GAP "<tool_call>"
"""
_UNENFORCED = frozenset({"not", "if", "dependentRequired", "minProperties", "maxProperties"})
_ANNOTATIONS = frozenset({"title", "description", "default", "examples"})
Define = Callable[[str, str], str]  # adds a rule with a name that starts so, and returns the name


@dataclass(frozen=True)
class Form:
    """What a reply may be, after its reasoning.

    Attributes:
        schema: Of its content. None allows any text.
        tools: Those that it may call.
        must_call: It has calls, and no content.
    """

    schema: Schema | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False


def write_grammar(form: Form, thinking: bool) -> str:
    """`thinking` says whether the prompt ends with the reasoning open."""
    rules: list[str] = []

    def define(prefix: str, body: str) -> str:
        rules.append(f"{prefix}{len(rules)}: {body}")
        return f"{prefix}{len(rules) - 1}"

    answers, openings = [], ["REASONING answer" if thinking else "answer"]
    if not form.must_call:
        content = "PROSE?" if form.schema is None else define("json", _json(form.schema))
        answers.append(f"GAP? {content}" if thinking and form.schema is not None else content)
    if form.tools:
        calls = " | ".join(define("call", _call(function_of(x), define)) for x in form.tools)
        rules.append(f"calls: ({calls}) (OPEN_CALL ({calls}))*")
        is_free = form.schema is None and not form.must_call
        answers.append("PROSE_INTO_CALL calls" if is_free else "OPEN_CALL calls")
        openings += ["REASONING_INTO_CALL calls"] * thinking
    start = f"start: {' | '.join(openings)}\nanswer: {' | '.join(answers)}"
    return "\n".join([start, *rules, _TERMINALS])


def _call(function: Mapping[str, Any], define: Define) -> str:
    """As the template writes it, with the arguments in the schema's order."""
    name, root = function["name"], function.get("parameters")
    options = alternatives(root, root)
    if len(options) != 1 or not re.fullmatch(TOOL_NAME, name):
        raise LingError(
            f"Calls of {name!r:.60} cannot be enforced. Give it a name with no spaces, and one "
            "object for its parameters."
        )
    _check_keywords(options[0])
    required, properties = listed(options[0], "required"), lookup(options[0], "properties")
    properties = dict(properties) if isinstance(properties, Mapping) else {}
    properties |= {key: {} for key in required if isinstance(key, str) and key not in properties}
    words = [_literal(f"{name}\n")]
    for key, schema in properties.items():
        opening = _literal(f"<arg_key>{key}</arg_key>\n<arg_value>")
        values = " | ".join(_values(schema, root, define))
        words.append(f"({opening} ({values}))" + "?" * (key not in required))
    return " ".join([*words, _literal("\n</tool_call>")])


def _values(schema: Any, root: Any, define: Define) -> list[str]:
    """The ways to write an argument, each with its closing tag. Strings are raw, the rest JSON."""

    def as_json(schema: Schema) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f'{define("json", _json({**shared, **schema}))} "</arg_value>"'

    def is_text(option: Schema) -> bool:
        return option.get("type") == "string" or option.keys() <= _ANNOTATIONS

    options = alternatives(schema, root)
    if not any(map(is_text, options)):
        return [as_json(schema)]
    if "RAW" in (texts := [_text(x) for x in options if is_text(x) and "const" not in x]):
        texts, options = ["RAW"], []  # it takes in all else, which the lexer could not tell apart
    return [
        *(define("TEXT", f'({text}) "</arg_value>"') for text in texts),
        *(_literal(f"{x['const']}</arg_value>") for x in options if is_text(x) and "const" in x),
        *(as_json(x) for x in options if not is_text(x)),
    ]


def _check_keywords(schema: Schema) -> None:
    if found := sorted(_UNENFORCED & schema.keys()):
        raise LingError(f"`{found[0]}` cannot be enforced in a tool's parameters. Leave it out.")


def _text(schema: Schema) -> str:
    _check_keywords(schema)
    terms = ["RAW"]
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not re.fullmatch(r"\d{1,6},\d{0,6}", bounds := f"{least},{most}"):
        raise LingError("minLength and maxLength must be whole numbers below a million.")
    if bounds != "0,":
        terms.append(f"/(?s:.{{{bounds}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        terms.append(_searching(pattern))
    return " & ".join(terms)


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and Lark's match the whole."""
    before, after = "" if pattern.startswith("^") else "ANY", "" if pattern.endswith("$") else "ANY"
    body = pattern.removeprefix("^").removesuffix("$")
    # Written as codes, these cannot end the expression and go on as grammar.
    body = re.sub(r"\\?([/\n\r])|\\.|\\$", lambda x: f"\\x{ord(x[1]):02x}" if x[1] else x[0], body)
    return f"({before} /(?:{body})/ {after})"


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE}, default=str)}"


def _literal(text: str) -> str:
    return json.dumps(text)
