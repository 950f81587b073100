"""Splits a reply into reasoning, content and tool calls as its text arrives, in linear time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from ling_jax.chat.detokeniser import unfinished_length
from ling_jax.chat.format import ChatFormat, ReasoningState
from ling_jax.chat.markers import undisguised
from ling_jax.chat.messages import Tool
from ling_jax.chat.tool_calls.streaming import ArgumentDelta, CallStart
from ling_jax.chat.tool_calls.syntax import ToolCall, ToolSyntax

Section = Literal["reasoning", "content", "call"]
_PROSE_WINDOW = 256  # the characters after a call's opening tag that can show it to be only quoted


@dataclass(frozen=True)
class Text:
    """A piece of a reply's reasoning or of its content."""

    section: Section
    text: str


Part = Text | ToolCall | CallStart | ArgumentDelta


@cache
def _any_of(tags: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern for any of the tags that are not empty."""
    return re.compile("|".join(re.escape(tag) for tag in tags if tag) or "(?!)")


class _OpenCall:
    """The body of a call whose closing tag has not arrived."""

    def __init__(self, syntax: ToolSyntax, tools: Sequence[Tool], is_streamed: bool) -> None:
        self.syntax = syntax
        self.stream = syntax.stream(tools) if is_streamed else None
        self.pieces: list[str] = []
        self.length = 0
        self._unchecked: list[str] = []  # the text since `is_inside_value` was last true

    def add(self, text: str) -> list[Part]:
        if not text:
            return []
        self.pieces.append(text)
        self._unchecked.append(text)
        self.length += len(text)
        return [*self.stream.push(text)] if self.stream else []

    def is_prose(self, following: str) -> bool:
        """Returns whether the body, with the text that follows it, starts as no call does."""
        if self.length >= _PROSE_WINDOW or self.syntax.prose_start is None:
            return False
        start = "".join(self.pieces) + following[: _PROSE_WINDOW - self.length]
        return self.syntax.prose_start.match(start) is not None

    def is_inside_value(self) -> bool:
        is_inside = self.syntax.is_inside_value("".join(self._unchecked))
        if is_inside:
            self._unchecked = [self.syntax.value_opening]
        return is_inside


@dataclass
class _Doubt:
    """What has followed a call's tag in open reasoning. It is a quotation if the reasoning closes.

    Attributes:
        written: The text itself.
        parts: What that text makes if the reasoning never closes.
    """

    written: list[str]
    parts: list[Part] = field(default_factory=list)
    has_call: bool = False


class ReplyParser:
    """A streaming parser whose result does not depend on how the text is cut into pieces.

    White space around each section is dropped. A malformed tool call is returned as text.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        state: ReasoningState,
        tools: Sequence[Tool] = (),
        may_call: bool = True,
        *,
        is_enforced: bool = False,
        streams_arguments: bool = False,
        continues_text: bool = False,
    ) -> None:
        """
        Args:
            may_call: If false, the tags of a tool call are read as ordinary text.
            is_enforced: A grammar guides the reply, so a whole call in its reasoning is a real one.
            streams_arguments: Each `ToolCall` comes after a `CallStart` and `ArgumentDelta`s.
            continues_text: The prompt holds the start of the reply, so a leading space is kept.
        """
        self.section: Section = "reasoning" if state is ReasoningState.OPEN else "content"
        self._tools = tools
        self._syntax = chat_format.tool_syntax if may_call else None
        self._markers = chat_format.markers
        self._is_enforced = is_enforced
        self._call_starts = self._syntax.first_characters(tools) if self._syntax else set()
        self._streams_arguments = streams_arguments
        self._held = ""  # text that may be the start of a tag
        self._spaces: list[str] = []  # white space that is returned only if more text follows
        self._started: set[Section] = {self.section} if continues_text else set()
        self._call: _OpenCall | None = None
        self._doubt: _Doubt | None = None
        self._parts: list[Part] = []

        reasoning = chat_format.reasoning
        is_optional = reasoning and state is ReasoningState.OPTIONAL
        self._awaited_opening = reasoning.opening if reasoning and is_optional else None
        self._reasoning_closing = reasoning.closing if reasoning else ""
        frame = chat_format.frame
        framing = [frame.opening, frame.closing, frame.ending]
        self._tags: dict[Section, list[str]] = {
            "reasoning": [*framing, self._reasoning_closing],
            "content": framing,
        }
        if syntax := self._syntax:
            self._tags["content"] += [
                syntax.opening,
                syntax.section_opening,
                syntax.section_closing,
            ]
            self._tags["call"] = [syntax.opening, syntax.closing]
            if reasoning and reasoning.ended_by_call:
                self._tags["reasoning"] += [syntax.opening, syntax.section_opening]

    def push(self, piece: str) -> list[Part]:
        """Takes more text, and returns the parts that can no longer change."""
        self._held += piece
        if self._resolve_opening():
            while self._read_to_next_tag():
                pass
        return self._take_parts()

    def finish(self) -> list[Part]:
        """Returns what was held back. An unfinished tool call becomes text."""
        if self._call:
            self._abandon_call(self._call, self._held)
        elif not self._held.startswith(self._markers):  # a tag that was cut short is dropped
            self._read(self._held)
        self._held = ""
        if self._doubt and self._doubt.has_call:
            self._accept_doubt()
        elif self._doubt:
            self._quote_doubt()
        return self._take_parts()

    def _take_parts(self) -> list[Part]:
        parts = self._parts
        self._parts = []
        return parts

    def _resolve_opening(self) -> bool:
        """Enters the reasoning if the reply opens it. Returns false while that is still unknown."""
        if self._awaited_opening is None:
            return True
        self._held = self._held.lstrip()
        if self._held.startswith(self._awaited_opening):
            self._held = self._held.removeprefix(self._awaited_opening)
            self.section = "reasoning"
        elif self._awaited_opening.startswith(self._held):
            return False
        self._awaited_opening = None
        return True

    def _read_to_next_tag(self) -> bool:
        """Reads the held text up to a tag and acts on that. Returns whether there may be more."""
        if self._call and self._is_quoted(self._call):
            self._held = "".join(self._call.pieces) + self._held
            self._call.pieces.clear()
            self._abandon_call(self._call)
        tags = (*self._tags[self.section], self._reasoning_closing if self._doubt else "")
        found = _any_of(tags).search(self._held)
        if found is None:
            ready = len(self._held) - unfinished_length(self._held, tags)
            self._read(self._held[:ready])
            self._held = self._held[ready:]
            return False
        self._read(self._held[: found.start()])
        self._held = self._held[found.end() :]
        self._follow_tag(found[0])
        return True

    def _is_quoted(self, call: _OpenCall) -> bool:
        """Returns whether the text after a call's tag shows that it starts no call."""
        is_guided = self._is_enforced and self._doubt and self._call_starts
        if is_guided and self._held and not call.pieces:
            return self._held[0] not in self._call_starts
        return call.is_prose(self._held)

    def _read(self, text: str) -> None:
        """Adds text that holds no tag to the current section."""
        if self._call:
            self._parts += self._call.add(text)
        else:
            self._add_text(text)

    def _follow_tag(self, tag: str) -> None:
        syntax = self._syntax
        if call := self._call:
            if call.is_inside_value():
                self._read(tag)
            elif tag == call.syntax.closing:
                self._close_call(call)
            else:
                self._abandon_call(call)
                self._follow_tag(tag)
            return
        starts_calls = syntax and tag in (syntax.opening, syntax.section_opening)
        if starts_calls and self.section == "reasoning":
            self._doubt = _Doubt(written=self._spaces)
            self._spaces = []
        if self._doubt and tag == self._reasoning_closing:
            self._quote_doubt()
        if syntax and tag == syntax.opening:
            is_streamed = self._streams_arguments and not self._doubt
            self._call = _OpenCall(syntax, self._tools, is_streamed)
            self.section = "call"
            return
        if self._doubt:
            self._doubt.written.append(tag)
        self._spaces = []
        self.section = "content"

    def _close_call(self, call: _OpenCall) -> None:
        syntax = call.syntax
        body = "".join(call.pieces)
        parsed = syntax.parse(body, self._tools)
        if parsed is None:
            self._abandon_call(call, syntax.closing)
            return
        parts: list[Part] = [parsed]
        if self._streams_arguments:
            stream = call.stream or syntax.stream(self._tools)
            parts = [*stream.finish(parsed.name, parsed.arguments, parsed.id), parsed]
        self._call = None
        self._spaces = []
        self.section = "content"
        if not self._doubt:
            self._parts += parts
            return
        self._doubt.written += [syntax.opening, body, syntax.closing]
        self._doubt.parts += parts
        self._doubt.has_call = True
        if self._is_enforced:
            self._accept_doubt()

    def _abandon_call(self, call: _OpenCall, ending: str = "") -> None:
        """Returns to the section that a call's tag interrupted, and adds the call as text."""
        self._call = None
        self.section = "content"
        self._add_text("".join([call.syntax.opening, *call.pieces, ending]))
        if self._doubt and not self._doubt.has_call:
            self._quote_doubt()

    def _accept_doubt(self) -> None:
        """Settles that the calls in open reasoning were real, and so ended it."""
        assert self._doubt
        self._parts += self._doubt.parts
        self._doubt = None

    def _quote_doubt(self) -> None:
        """Settles that all the text in doubt was reasoning."""
        assert self._doubt
        written = "".join(self._doubt.written)
        self._doubt = None
        self._spaces = []
        self._started.discard("content")
        self.section = "reasoning"
        self._add_text(written)

    def _add_text(self, text: str) -> None:
        if self._doubt:
            self._doubt.written.append(text)
        if self.section not in self._started:
            text = text.lstrip()
        if shown := text.rstrip():
            part = Text(self.section, undisguised("".join([*self._spaces, shown])))
            (self._doubt.parts if self._doubt else self._parts).append(part)
            self._started.add(self.section)
            self._spaces = []
        if spaces := text[len(shown) :]:
            self._spaces.append(spaces)
