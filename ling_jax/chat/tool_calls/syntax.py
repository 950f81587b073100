"""A parsed tool call, and the interface that every tool-call syntax implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ling_jax.chat.lark import Rules
from ling_jax.chat.messages import Function, Tool


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made to one of the conversation's tools."""

    name: str
    arguments: dict[str, Any]


class ToolSyntax(Protocol):
    """A way to write a tool call: an opening tag, a body and a closing tag."""

    @property
    def opening(self) -> str:
        """The tag that starts a call."""

    @property
    def closing(self) -> str:
        """The tag that ends a call."""

    def is_inside_value(self, body: str) -> bool:
        """Returns whether an unfinished body ends in a value, where a closing tag is only text."""

    def parse(self, body: str, tools: Sequence[Tool]) -> ToolCall | None:
        """Returns the call that the text between the tags makes, or None if it is malformed."""

    def write_rule(self, function: Function, rules: Rules) -> str:
        """Returns an expression that matches a valid call's body together with its closing tag."""
