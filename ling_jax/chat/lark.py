"""Builds grammars in llguidance's dialect of Lark.

Lower-case names are rules and upper-case names are terminals. The lexer cannot back up, so free
text and the tag that ends it must be one terminal. A marker token is the exception: no terminal
matches one, so it ends any text, and only a rule can name it.
"""

import json
import re
from collections.abc import Sequence

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from ling_jax.chat.base_tokenizer import as_utf8
from ling_jax.chat.schema import Schema
from ling_jax.errors import LingError

MAX_GRAMMAR_CHARACTERS = 2**21  # references can make a grammar much longer than its schemas

# White space is bounded, because a model that has lost its way can write it for ever.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}


class Rules:
    """The rules and terminals of a grammar that is being written. `ANY` matches any text."""

    def __init__(self, markers: Sequence[str] = ()) -> None:
        self._markers = tuple(markers)
        self._lines = ["ANY: /(?s:.*)/"]
        self._length = 0

    def define(self, prefix: str, body: str) -> str:
        """Adds a rule, or a terminal if `prefix` is in upper case, and returns its unique name."""
        self._length += len(body)
        if self._length > MAX_GRAMMAR_CHARACTERS:
            raise LingError(
                f"The grammar passes the limit of {MAX_GRAMMAR_CHARACTERS:,} characters. Simplify "
                "the schemas."
            )
        as_utf8(body)
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def define_json(self, schema: Schema) -> str:
        """Adds a rule that matches the JSON values that `schema` accepts, and returns its name."""
        styled = {**schema, "x-guidance": _JSON_STYLE}
        return self.define("json", f"%json {json.dumps(styled, default=str)}")

    def define_regex(self, pattern: str) -> str:
        """Adds a rule that matches the texts that are whole matches of `pattern`."""
        as_utf8(pattern)
        unanchored = re.sub(r"^\^|(?<!\\)\$\Z", "", pattern)
        return self.define("regex", f"/{llguidance.regex_to_lark(unanchored)}/")

    def define_grammar(self, source: str) -> str:
        """Adds a user's whole grammar, in Lark or in llama.cpp's GBNF, as one rule."""
        try:
            lark = any_to_lark(source)
        except Exception as error:  # the converter raises a bare Exception
            raise LingError(
                f"The grammar is not valid GBNF ({error!s:.200}). Correct it."
            ) from None
        return self.define("grammar", f"%lark {{\n{lark}\n}}")

    def tag(self, tag: str) -> str:
        """Returns an expression for a rule that matches a tag. An empty tag gives an empty one."""
        pieces = [tag]
        if self._markers:
            pieces = re.split(f"({'|'.join(map(re.escape, self._markers))})", tag)
        return " ".join(x if x in self._markers else literal(x) for x in pieces if x)

    def text_before(self, *tags: str) -> str:
        """Returns a terminal expression for text that ends before any of `tags` would."""
        return text_without(*(tag for tag in tags if tag and not tag.startswith(self._markers)))

    def define_tagged(self, prefix: str, text: str, tag: str) -> str:
        """Defines the terminal expression `text` and then a tag, and returns the name."""
        if not tag.startswith(self._markers):
            return self.define(prefix, f"{text} {literal(tag)}")
        # Two terminals for the same text would leave the lexer to guess between them.
        terminal = text if text.isidentifier() else self.define(prefix, text)
        return self.define(prefix.lower(), f"{terminal}? {self.tag(tag)}")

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
