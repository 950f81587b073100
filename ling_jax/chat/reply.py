"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ling_jax.chat.detokeniser import unfinished_length
from ling_jax.chat.format import ChatFormat, ReasoningState
from ling_jax.chat.markers import undisguised
from ling_jax.chat.messages import Tool
from ling_jax.chat.tool_calls.syntax import ToolCall

Section = Literal["reasoning", "content", "call"]


@dataclass(frozen=True)
class Text:
    """A piece of a reply's reasoning or of its content."""

    section: Section
    text: str


Part = Text | ToolCall


class ReplyParser:
    """A streaming parser whose result does not depend on how the text is cut into pieces.

    White space around each section is dropped. A malformed tool call is returned as content.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        state: ReasoningState,
        tools: Sequence[Tool] = (),
        may_call: bool = True,
    ) -> None:
        """If `may_call` is false, the tags of a tool call are read as ordinary text."""
        self.section: Section = "reasoning" if state is ReasoningState.OPEN else "content"
        self._tools = tools
        self._syntax = chat_format.tool_syntax if may_call else None
        self._markers = chat_format.markers
        self._held = ""  # text that has arrived, but cannot be returned yet
        self._started: set[Section] = set()  # the sections that have returned some text
        self._awaited_opening: str | None = None  # the tag with which the reply may yet start
        # For each section, the tags that end it and the section that each of them starts.
        self._exits: dict[Section, dict[str, Section]] = {"reasoning": {}, "content": {}}

        frame = chat_format.frame
        for tag in filter(None, (frame.opening, frame.closing, frame.ending)):
            self._exits["reasoning"][tag] = "content"
            self._exits["content"][tag] = "content"
        reasoning = chat_format.reasoning
        if reasoning:
            self._exits["reasoning"][reasoning.closing] = "content"
            if state is ReasoningState.OPTIONAL:
                self._awaited_opening = reasoning.opening
        if syntax := self._syntax:
            self._exits["content"][syntax.opening] = "call"
            self._exits["call"] = {syntax.closing: "content"}
            for tag in filter(None, (syntax.section_opening, syntax.section_closing)):
                self._exits["content"][tag] = "content"
            if reasoning and reasoning.ended_by_call:
                self._exits["reasoning"][syntax.opening + syntax.body_start] = "call"
                if syntax.section_opening:
                    self._exits["reasoning"][syntax.section_opening] = "content"

    def push(self, piece: str) -> list[Part]:
        """Takes more text, and returns the parts that can no longer change."""
        self._held += piece
        if not self._resolve_opening():
            return []
        parts: list[Part] = []
        while found := self._next_exit():
            position, tag = found
            parts += self._close_section(self._held[:position])
            self.section = self._exits[self.section][tag]
            if self._syntax and self.section == "call":
                tag = self._syntax.opening  # anything after this belongs to the call's body
            self._held = self._held[position + len(tag) :]
        if self.section != "call":
            undecided = unfinished_length(self._held, list(self._exits[self.section]))
            ready = self._held[: len(self._held) - undecided].rstrip()
            self._held = self._held[len(ready) :]
            parts += self._text(ready)
        return parts

    def finish(self) -> list[Part]:
        """Returns what was held back. An unfinished tool call becomes content."""
        if self._syntax and self.section == "call":
            return self._text((self._syntax.opening + self._held).rstrip())
        is_cut_tag = self._held.lstrip().startswith(self._markers)
        return [] if is_cut_tag else self._text(self._held.rstrip())

    def _resolve_opening(self) -> bool:
        """Enters the reasoning if the reply opens it. Returns false while that is still unknown."""
        if self._awaited_opening is None:
            return True
        start = self._held.lstrip()
        if start.startswith(self._awaited_opening):
            self._held = start.removeprefix(self._awaited_opening)
            self.section = "reasoning"
        elif self._awaited_opening.startswith(start):
            return False
        self._awaited_opening = None
        return True

    def _next_exit(self) -> tuple[int, str] | None:
        """Returns the first held tag that ends the current section, with its position."""
        found = [(self._find(tag), tag) for tag in self._exits[self.section]]
        return min(((position, tag) for position, tag in found if position >= 0), default=None)

    def _find(self, tag: str) -> int:
        """Returns the tag's first position outside an argument's value, or -1."""
        position = self._held.find(tag)
        if self._syntax and self.section == "call":
            while position >= 0 and self._syntax.is_inside_value(self._held[:position]):
                position = self._held.find(tag, position + 1)
        return position

    def _close_section(self, text: str) -> list[Part]:
        """Returns the parts that the last text of the current section makes."""
        syntax = self._syntax
        if syntax is None or self.section != "call":
            return self._text(text.rstrip())
        if call := syntax.parse(text, self._tools):
            return [call]
        return self._text(syntax.opening + text + syntax.closing)

    def _text(self, text: str) -> list[Part]:
        section: Section = "reasoning" if self.section == "reasoning" else "content"
        if section not in self._started:
            text = text.lstrip()
        if not text:
            return []
        self._started.add(section)
        return [Text(section, undisguised(text))]
