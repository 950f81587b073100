"""A reply is a `Stream` while it is being generated, and an `Output` once it has finished."""

import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from ling_jax.chat.decoder import Piece
from ling_jax.chat.reply import Text
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.engine.engine import Engine
from ling_jax.engine.requests import ScoredGeneration
from ling_jax.engine.sequence import FinishReason
from ling_jax.llm.request import Request
from ling_jax.sampling import TokenLogprobs

SHORTEST_WITH_PROGRESS = 4096  # tokens in a prompt
SECONDS_BETWEEN_LINES = 30  # of progress, where no bar can be redrawn


@dataclass(frozen=True)
class Output:
    """A finished reply, with its text, its tokens and its timings.

    Attributes:
        text: All that the model wrote, tags included. It is empty if there is no tokenizer.
        token_ids: The tokens that it wrote, without the stop id.
        finish_reason: `stop`, `length`, `cancelled` or `error`.
        reasoning, content, tool_calls: The parts of a chat reply. Any other reply is all content.
        thinking_cut_short: Whether the token limit came before the reasoning had ended.
        first_token_seconds, tokens_per_second: The speeds, which leave out compiling.
        logprobs: One for each of `token_ids`, if they were asked for.
        error: What went wrong, if the reason is `error`: logits that were not finite, for one.
        cached_tokens: The number of prompt tokens that the prefix cache supplied.
        drafted_tokens, accepted_tokens: The speculative tokens that were verified, and accepted.
        prompt_logprobs: One for each prompt token after the first, if they were asked for.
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
    logprobs: list[TokenLogprobs] | None = field(compare=False, repr=False)
    error: str | None
    cached_tokens: int = field(compare=False)
    drafted_tokens: int = field(compare=False)
    accepted_tokens: int = field(compare=False)
    prompt_logprobs: list[TokenLogprobs] | None = field(default=None, compare=False, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """This reply as the conversation's next message."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                ({"id": call.id} if call.id else {})
                | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class ModelledTimes:
    """The times that a reply's steps would take on Ascend cards, with their communication.

    Attributes:
        first_token_ms: From the request to its first token, if there was one.
        token_ms: The mean for each later token, if there were any.
    """

    first_token_ms: float | None
    token_ms: float | None


class Stream:
    """Yields a reply's text in pieces. Streams that are open together are batched together."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine = engine
        self._request = request
        self._generation = request.generation
        self._decoder = request.decoder
        self._pieces_read = 0
        self._parts: deque[Text | ToolCall] = deque()
        self._cancel = weakref.finalize(self, request.cancel)
        request.generation.on_progress = request.decode  # any open stream may take the step
        engine.submit(request.generation)

    @property
    def has_text(self) -> bool:
        """Whether the reply has text. With no tokenizer, it has only token ids."""
        return self._decoder.has_text

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while piece := self._next_piece():
            if piece.text:
                return piece.text
        raise StopIteration

    def parts(self) -> Iterator[Text | ToolCall]:
        """Yields the same reply as pieces of reasoning and of content, and whole tool calls."""
        while self._parts or self._next_piece():
            while self._parts:
                yield self._parts.popleft()

    def close(self) -> None:
        """Cancels the rest of the reply. Dropping the stream does the same."""
        self._cancel()

    @property
    def output(self) -> Output:
        """The whole reply. Reading this runs it to its end."""
        while self._next_piece():
            pass
        return _output_of(self._request)

    def _next_piece(self) -> Piece | None:
        """Steps the engine until there is an unread piece. Returns None at the reply's end."""
        generation = self._generation
        pieces = self._decoder.pieces
        is_long = generation.prompt_length >= SHORTEST_WITH_PROGRESS
        if is_long and not (generation.finish_reason or pieces):
            self._prefill_with_progress()
        while not generation.finish_reason and self._pieces_read == len(pieces):
            self._engine.step()
        self._request.decode()  # another thread's step may not have come to that yet
        if self._pieces_read == len(pieces):
            return None
        piece = pieces[self._pieces_read]
        self._pieces_read += 1
        self._parts += (part for part in piece.parts if isinstance(part, Text | ToolCall))
        return piece

    def _prefill_with_progress(self) -> None:
        """Runs prefill under a progress bar. It shows no estimate, as later tokens take longer."""
        generation = self._generation
        columns = "Reading the prompt", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task("", total=generation.prompt_length)
            last_line = time.monotonic()
            while not (generation.finish_reason or self._decoder.pieces):
                self._engine.step()
                bar.update(task, completed=generation.computed)
                is_due = time.monotonic() - last_line >= SECONDS_BETWEEN_LINES
                if is_due and not bar.console.is_interactive:
                    bar.console.print(bar)
                    last_line = time.monotonic()


def modelled_times(stream: Stream) -> ModelledTimes | None:
    """Times the steps that ran during a finished reply, if its engine logs them."""
    if not (log := stream._engine.runner.log):
        return None
    submitted, *tokens = stream._generation.times
    first_token_ms = log.time_ms(submitted, tokens[0]) if tokens else None
    token_ms = log.time_ms(tokens[0], tokens[-1]) / (len(tokens) - 1) if tokens[1:] else None
    return ModelledTimes(first_token_ms, token_ms)


def _output_of(request: Request) -> Output:
    """Collects the output of a request that has finished."""
    assert request.finish_reason
    generation = request.generation
    decoder = request.decoder
    pieces = decoder.pieces
    times = generation.times
    parts = [part for piece in pieces for part in piece.parts]

    def section(name: str) -> str:
        texts = (part for part in parts if isinstance(part, Text))
        return "".join(part.text for part in texts if part.section == name)

    logprobs = [piece.logprobs for piece in pieces if piece.logprobs]
    has_logprobs = generation.sampler.params.logprobs is not None
    seconds = times[-1] - times[1] if len(times) > 2 else 0
    return Output(
        text="".join(piece.text for piece in pieces),
        token_ids=request.token_ids,
        finish_reason=request.finish_reason,
        prompt_token_ids=generation.token_ids[: generation.prompt_length],
        reasoning=section("reasoning"),
        content=section("content"),
        tool_calls=[part for part in parts if isinstance(part, ToolCall)],
        thinking_cut_short=decoder.is_reasoning and request.finish_reason == "length",
        first_token_seconds=times[1] - times[0] if len(times) > 1 else None,
        tokens_per_second=(len(times) - 2) / seconds if seconds else None,
        logprobs=logprobs if has_logprobs else None,
        error=request.error,
        cached_tokens=generation.cached_tokens,
        drafted_tokens=generation.drafted_tokens,
        accepted_tokens=generation.accepted_tokens,
        prompt_logprobs=generation.prompt_logprobs
        if isinstance(generation, ScoredGeneration)
        else None,
    )
