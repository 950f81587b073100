"""Writes a reply as a run of blocks, which are Anthropic's content blocks and OpenAI's items."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ling_jax.chat.reply import Part, Section, Text
from ling_jax.chat.tool_calls.streaming import ArgumentDelta, CallStart, to_json
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.llm.request_builder import RequestBuilder
from ling_jax.server.apis.body import Json, ReplyBody
from ling_jax.server.apis.writer import Writer, named_event, new_id
from ling_jax.server.worker import Job, Update


@dataclass
class Block:
    """A run of reasoning or of content, or one tool call, whose text is its arguments' JSON."""

    index: int
    section: Section
    start: CallStart | None = None
    call: ToolCall | None = None  # once it has closed, and has proved to be well formed
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        """All of its text so far."""
        return "".join(self.pieces)


_Body = TypeVar("_Body", bound=ReplyBody)


class BlockWriter(Writer[_Body]):
    """Follows the blocks of a job's one reply. An API says which events each step makes."""

    def __init__(self, body: _Body, job: Job, builder: RequestBuilder, model_name: str) -> None:
        super().__init__(body, job, builder, model_name)
        self._id = new_id("")
        self._blocks: list[Block] = []
        self._has_ended = False
        [self._request] = job.requests
        self._generation = self._request.generation
        self._decoder = self._request.decoder

    @abstractmethod
    def _reply_started(self) -> Iterable[Json]: ...

    @abstractmethod
    def _block_opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _block_grew(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _block_closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _reply_ended(self) -> Iterable[Json]: ...

    @abstractmethod
    def _finished_reply(self) -> Json:
        """Returns the response, once every block has been followed."""

    def _event(self, value: Json) -> str:
        return named_event(value)

    def _whole(self, updates: list[Update]) -> Json:
        for _ in self._follow(updates[0]):
            pass
        return self._finished_reply()

    def _events(self, update: Update) -> Iterator[str]:
        return map(self._event, self._follow(update))

    def _last_events(self) -> Iterator[str]:
        self._has_ended = True
        closing = self._block_closed(self._blocks[-1]) if self._blocks else ()
        return map(self._event, [*closing, *self._reply_ended()])

    def _follow(self, update: Update) -> Iterator[Json]:
        if update.first_token == 0:
            yield from self._reply_started()
        for piece in update.pieces:
            for part in piece.parts:
                yield from self._add(part)

    def _add(self, part: Part) -> Iterator[Json]:
        match part:
            case Text(section, text):
                if not self._blocks or self._blocks[-1].section != section:
                    yield from self._open(section)
                yield from self._grow(text)
            case CallStart():
                yield from self._open("call", part)
            case ArgumentDelta(text):
                yield from self._grow(text)
            case ToolCall():
                if not self._body.stream:  # then it comes unannounced
                    yield from self._open("call", CallStart(part.name, part.id))
                    yield from self._grow(to_json(part.arguments))
                self._blocks[-1].call = part

    def _open(self, section: Section, start: CallStart | None = None) -> Iterator[Json]:
        if self._blocks:
            yield from self._block_closed(self._blocks[-1])
        self._blocks.append(Block(len(self._blocks), section, start))
        yield from self._block_opened(self._blocks[-1])

    def _grow(self, text: str) -> Iterable[Json]:
        self._blocks[-1].pieces.append(text)
        return self._block_grew(self._blocks[-1], text)
