"""Builds grammars in llguidance's dialect of Lark.

Lower-case names are rules and upper-case names are terminals. The lexer cannot back up, so free
text and the tag that ends it must be one terminal.
"""

import json

from ling_jax.chat.schema import Schema

# White space is bounded, because a model that has lost its way can write it for ever.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}


class Rules:
    """The rules and terminals of a grammar that is being written. `ANY` matches any text."""

    def __init__(self) -> None:
        self._lines = ["ANY: /(?s:.*)/"]

    def define(self, prefix: str, body: str) -> str:
        """Adds a rule, or a terminal if `prefix` is in upper case, and returns its unique name."""
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def define_json(self, schema: Schema) -> str:
        """Adds a rule that matches the JSON values that `schema` accepts, and returns its name."""
        styled = {**schema, "x-guidance": _JSON_STYLE}
        return self.define("json", f"%json {json.dumps(styled, default=str)}")

    def source(self, start: str) -> str:
        """Returns the text of the grammar whose start rule has the body `start`."""
        return "\n".join([f"start: {start}", *self._lines, ""])


def literal(text: str) -> str:
    """Returns an expression that matches exactly `text`."""
    return json.dumps(text)


def text_without(*tags: str) -> str:
    """Returns a terminal expression that matches any text in which none of `tags` occurs."""
    if not tags:
        return "ANY"
    any_tag = " | ".join(map(literal, tags))
    return f"(ANY & ~(ANY ({any_tag}) ANY))"
