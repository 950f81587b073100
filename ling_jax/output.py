"""A reply, as it arrives and once it is whole."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ling_jax.chat.reply import ReplyParser, Text, ToolCall
from ling_jax.engine.engine import Engine
from ling_jax.engine.requests import Generation
from ling_jax.engine.sequence import FinishReason


@dataclass(frozen=True)
class Output:
    """One reply.

    Attributes:
        text: All that the model wrote, tags included. Empty if the checkpoint has no tokenizer.
        token_ids: The tokens that it wrote, without the stop id.
        finish_reason: `stop`, `length`, `cancelled`, or `error` if its logits were not finite.
        reasoning, content, tool_calls: A chat reply, taken apart. Any other reply is all content.
        thinking_cut_short: Whether the token limit came before the reasoning had ended.
        first_token_seconds, tokens_per_second: Neither counts compiling.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_token_ids: list[int] = field(repr=False)
    reasoning: str
    content: str
    tool_calls: list[ToolCall]
    thinking_cut_short: bool
    first_token_seconds: float | None = field(compare=False)
    tokens_per_second: float | None = field(compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """This reply as the conversation's next message."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


class Stream:
    """Yields a reply's text in pieces. Streams that are open together are batched together."""

    def __init__(self, engine: Engine, generation: Generation, parser: ReplyParser | None) -> None:
        self._engine, self._generation, self._parser = engine, generation, parser
        self._text: list[str] = []
        self._parts: list[Text | ToolCall] = []
        self._parts_given = 0
        self._is_parsed = parser is None
        self._cancel = weakref.finalize(self, _cancel, generation)
        engine.submit(generation)

    @property
    def has_text(self) -> bool:
        """False if the checkpoint has no tokenizer, so that the reply is only token ids."""
        return self._generation.detokeniser is not None

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        generation = self._generation
        while generation.pieces or not generation.finish_reason:
            if not generation.pieces:
                self._engine.step()
            elif piece := generation.pieces.popleft():
                self._text.append(piece)
                self._parts += (
                    self._parser.push(piece) if self._parser else [Text("content", piece)]
                )
                return piece
        if self._parser and not self._is_parsed:
            self._parts += self._parser.finish()
            self._is_parsed = True
        raise StopIteration

    def parts(self) -> Iterator[Text | ToolCall]:
        """The same reply as pieces of reasoning and of content, and whole tool calls."""
        more = True
        while more:
            more = next(self, None) is not None
            while self._parts_given < len(self._parts):
                self._parts_given += 1
                yield self._parts[self._parts_given - 1]

    def close(self) -> None:
        """Ends the reply where it stands. Dropping the stream does the same."""
        self._cancel()

    @property
    def output(self) -> Output:
        """The whole reply. Reading this runs it to its end."""
        for _ in self:
            pass
        generation, times = self._generation, self._generation.times
        assert generation.finish_reason

        def section(name: str) -> str:
            return "".join(x.text for x in self._parts if isinstance(x, Text) and x.section == name)

        is_thinking = self._parser is not None and self._parser.section == "reasoning"
        return Output(
            text="".join(self._text),
            token_ids=generation.token_ids[generation.prompt_length :],
            finish_reason=generation.finish_reason,
            prompt_token_ids=generation.token_ids[: generation.prompt_length],
            reasoning=section("reasoning"),
            content=section("content"),
            tool_calls=[part for part in self._parts if isinstance(part, ToolCall)],
            thinking_cut_short=is_thinking and generation.finish_reason == "length",
            first_token_seconds=times[1] - times[0] if len(times) > 1 else None,
            tokens_per_second=(len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None,
        )


def _cancel(generation: Generation) -> None:
    generation.finish_reason = generation.finish_reason or "cancelled"
