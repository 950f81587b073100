"""A parsed tool call, and the interface that every tool-call syntax implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ling_jax.chat.lark import Rules
from ling_jax.chat.messages import Function, Tool, function_of
from ling_jax.chat.tool_calls.streaming import ArgumentStream


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made to one of the conversation's tools.

    Attributes:
        id: What the model called this call, in a format where it names them. Otherwise None.
    """

    name: str
    arguments: dict[str, Any]
    id: str | None = field(default=None, compare=False, repr=False)


class ToolSyntax(ABC):
    """A way to write a tool call: an opening tag, a body and a closing tag.

    Attributes:
        section_opening, section_closing: The tags around a run of calls, if it has any.
        inner_tags: The tags in a body that a tokenizer may have as tokens.
        body_start: What a grammar starts a body with, if that is not the tool's name.
        prose_start: Matches the start of text that cannot be a body, and so follows a quoted tag.
        value_opening: The shortest body that ends inside a value.
    """

    opening: ClassVar[str]
    closing: ClassVar[str]
    section_opening: ClassVar[str] = ""
    section_closing: ClassVar[str] = ""
    inner_tags: ClassVar[tuple[str, ...]] = ()
    body_start: ClassVar[str] = ""
    prose_start: ClassVar[re.Pattern[str] | None] = None
    value_opening: ClassVar[str] = ""

    @property
    def tags(self) -> tuple[str, ...]:
        """Every tag that the parser must see."""
        outer = self.opening, self.closing, self.section_opening, self.section_closing
        return (*filter(None, outer), *self.inner_tags)

    def first_characters(self, tools: Sequence[Tool]) -> set[str]:
        """Returns what an enforced body starts with. Before other text, the tag is only quoted.

        A grammar's lexer sees one byte ahead. If that cannot tell the two apart, the set is empty.
        """
        firsts = {(self.body_start or function_of(tool)["name"])[:1] for tool in tools}
        is_one_byte = all(len(first) == 1 and first.isascii() for first in firsts)
        return firsts if is_one_byte and not self.section_opening else set()

    @abstractmethod
    def is_inside_value(self, body: str) -> bool:
        """Returns whether an unfinished body ends in a value, where a closing tag is only text."""

    @abstractmethod
    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        """Returns the call that the text between the tags makes, or None if it is malformed."""

    @abstractmethod
    def stream(self, tools: Sequence[Tool]) -> ArgumentStream:
        """Returns a reader that gives out one call's arguments as they are written."""

    @abstractmethod
    def write_rule(self, function: Function, rules: Rules) -> str:
        """Returns an expression that matches a valid call's body together with its closing tag."""
