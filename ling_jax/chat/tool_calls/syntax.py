"""A parsed tool call, and the interface that every tool-call syntax implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ling_jax.chat.lark import Rules
from ling_jax.chat.messages import Function, Tool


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
        body_start: The text that every body starts with. In reasoning, an opening tag that is not
            followed by this is only quoted.
    """

    opening: ClassVar[str]
    closing: ClassVar[str]
    section_opening: ClassVar[str] = ""
    section_closing: ClassVar[str] = ""
    body_start: ClassVar[str] = ""

    @abstractmethod
    def is_inside_value(self, body: str) -> bool:
        """Returns whether an unfinished body ends in a value, where a closing tag is only text."""

    @abstractmethod
    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        """Returns the call that the text between the tags makes, or None if it is malformed."""

    @abstractmethod
    def write_rule(self, function: Function, rules: Rules) -> str:
        """Returns an expression that matches a valid call's body together with its closing tag."""
