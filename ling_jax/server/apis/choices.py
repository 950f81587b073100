"""What OpenAI's two completion APIs share: a list of choices, and their log-probabilities."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from ling_jax.engine.requests import ScoredGeneration
from ling_jax.sampling import TokenLogprobs
from ling_jax.server.apis.body import ANY_OBJECT, Json, Lenient, ReplyBody, Strict, Top
from ling_jax.server.apis.writer import Writer, data_event, new_id
from ling_jax.server.errors import ApiError
from ling_jax.server.settings import MAX_CHOICES
from ling_jax.server.worker import Update

_DONE = "data: [DONE]\n\n"


class StreamOptions(Lenient):
    include_usage: bool | None = None


class JsonSchema(Strict):
    body: Json = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it is enforced either way


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChoicesBody(ReplyBody):
    """The parameters that both routes take."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    prompt_logprobs: Top | None = None

    def _schema(self) -> Json | None:
        kind = self.response_format.type
        given = self.response_format.json_schema
        if (kind == "json_schema") != (given is not None):
            message = "`response_format` takes a `json_schema` if that is its type, and only then."
            raise ApiError(400, message, param="response_format")
        if given:
            return given.body
        return ANY_OBJECT if kind == "json_object" else None

    def _check_prompt_logprobs(self) -> None:
        if self.stream and self.prompt_logprobs is not None:
            message = "`prompt_logprobs` are not streamed. Leave out `stream`."
            raise ApiError(400, message, param="prompt_logprobs")


_Body = TypeVar("_Body", bound=ChoicesBody)


class ChoicesWriter(Writer[_Body]):
    """Writes a response whose replies are `choices`. A stream has an event for each token."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    @abstractmethod
    def _text(self, update: Update, is_whole: bool) -> Json:
        """Returns the fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, update: Update) -> Json:
        """Returns the `logprobs` field of a choice."""

    def _finish_reason(self, update: Update) -> str | None:
        return update.finish_reason

    @cached_property
    def _head(self) -> Json:
        return {
            "id": new_id(self.id_prefix),
            "created": int(time.time()),
            "model": self._model_name,
        }

    def _whole(self, updates: list[Update]) -> Json:
        choices = [self._choice(update, is_whole=True) for update in updates]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    @cached_property
    def _chunk_head(self) -> Json:
        return self._head | {"object": self.chunk_kind}

    def _events(self, update: Update) -> list[str]:
        """The fields that every event repeats are formatted once."""
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        empty = data_event(self._chunk_head | {"choices": []} | usage)
        before, _, after = empty.rpartition("[]")
        return [f"{before}[{json.dumps(choice)}]{after}" for choice in self._streamed(update)]

    def _last_events(self) -> Iterator[str]:
        if self._body.stream_options.include_usage:
            yield data_event(self._chunk_head | {"choices": [], "usage": self._usage()})
        yield _DONE

    def _failure_events(self, failure: ApiError) -> list[str]:
        return [data_event(failure.openai_body), _DONE]

    def _streamed(self, update: Update) -> Iterator[Json]:
        choice, first, pieces, reason = update
        for token, piece in enumerate(pieces, first):
            if piece.parts or piece.logprobs or self._body.return_token_ids:
                yield self._choice(Update(choice, token, [piece], None), is_whole=False)
        if reason:
            yield self._choice(Update(choice, first + len(pieces), [], reason), is_whole=False)

    def _choice(self, update: Update, is_whole: bool) -> Json:
        generation = self._job.generations[update.choice]
        has_logprobs = generation.sampler.params.logprobs is not None
        choice = {
            "index": update.choice,
            **self._text(update, is_whole),
            "logprobs": self._logprobs(update) if has_logprobs else None,
            "finish_reason": self._finish_reason(update),
        }
        if update.finish_reason:
            choice["stop_reason"] = self._stop_reason(update.choice)
        if self._body.return_token_ids:
            choice["token_ids"] = self._token_ids(update)
        return choice

    def _token_ids(self, update: Update) -> list[int]:
        """A reply's last piece has no token."""
        request = self._job.requests[update.choice]
        end = min(update.first_token + len(update.pieces), request.reply_length)
        start = request.generation.prompt_length
        return request.generation.token_ids[start + update.first_token : start + end]

    def _stop_reason(self, choice: int) -> str | int | None:
        """Returns the request's own stop string or stop id that ended a reply, as vLLM does."""
        request = self._job.requests[choice]
        if request.stop_id in request.generation.sampler.params.stop_token_ids:
            return request.stop_id
        return request.decoder.stop_string

    def _usage(self) -> Json:
        firsts = self._job.generations[:: self._body.n]  # a prompt counts once
        read = sum(generation.prompt_length for generation in firsts)
        cached = sum(generation.cached_tokens for generation in firsts)
        written = sum(request.reply_length for request in self._job.requests)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _prompt_fields(self, choice: int) -> Json:
        """Returns what was asked about a choice's prompt, in vLLM's form."""
        generation = self._job.generations[choice]
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = generation.token_ids[: generation.prompt_length]
        if (count := self._body.prompt_logprobs) is not None:
            ranked = (self._ranked(scored, count) for scored in self._prompt_logprobs(choice))
            fields["prompt_logprobs"] = [None, *ranked]
        return fields

    def _prompt_logprobs(self, choice: int) -> list[TokenLogprobs]:
        generation = self._job.generations[choice]
        return generation.prompt_logprobs if isinstance(generation, ScoredGeneration) else []

    def _ranked(self, scored: TokenLogprobs, count: int) -> Json:
        """Returns the prompt's own token and the `count` likeliest, by their ids."""
        ranked = {scored.token_id: (scored.logprob, scored.rank)}
        for rank, (token, logprob) in enumerate(islice(scored.top.items(), count), 1):
            ranked[token] = (logprob, rank)
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._token_text(token)}
            for token, (logprob, rank) in ranked.items()
        }

    def _token_text(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="replace")

    def _token_bytes(self, token: int) -> bytes:
        if not self._builder.encoder.assets.tokenizer:
            return f"token_id:{token}".encode()
        return self._builder.vocabulary.token_bytes[token]
