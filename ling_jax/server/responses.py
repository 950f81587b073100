"""Replies as OpenAI's API writes them, whole or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ling_jax.chat.reply import Text, ToolCall
from ling_jax.replies import Replies
from ling_jax.server.errors import ApiError
from ling_jax.server.protocol import Body, CompletionBody
from ling_jax.server.worker import Job, Update

Json = dict[str, Any]


class Writer(ABC):
    """Writes one job's response. A whole reply and a streamed one are made of the same pieces."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: Body, job: Job, replies: Replies, model_name: str) -> None:
        self._body, self._job, self._replies = body, job, replies
        self._generations = job.generations
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self) -> Json:
        if failure := self._failure():
            raise failure
        choices = [
            self._choice(Update(n, 0, x.pieces, x.finish_reason), is_whole=True)
            for n, x in enumerate(self._generations)
        ]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """An event for each token that adds something. Several may be written together."""
        wants_usage = self._body.stream_options.include_usage
        head = self._head | {"object": self.chunk_kind} | ({"usage": None} if wants_usage else {})
        async for updates in self._job.updates():
            if failure := self._failure():
                yield _event(failure.body)
                break
            choices = (choice for update in updates for choice in self._streamed(update))
            if text := "".join(_event(head | {"choices": [choice]}) for choice in choices):
                yield text
        else:
            if wants_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    @abstractmethod
    def _text(self, update: Update, is_whole: bool) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, update: Update) -> Json: ...

    def _finish_reason(self, update: Update) -> str | None:
        return update.finish_reason

    def _streamed(self, update: Update) -> Iterator[Json]:
        choice, first, pieces, reason = update
        for token, piece in enumerate(pieces, first):
            if piece.parts or piece.logprobs or self._body.return_token_ids:
                yield self._choice(Update(choice, token, [piece], None), is_whole=False)
        if reason:
            yield self._choice(Update(choice, first + len(pieces), [], reason), is_whole=False)

    def _choice(self, update: Update, is_whole: bool) -> Json:
        generation = self._generations[update.choice]
        has_logprobs = generation.sampler.params.logprobs is not None
        choice = {
            "index": update.choice,
            **self._text(update, is_whole),
            "logprobs": self._logprobs(update) if has_logprobs else None,
            "finish_reason": self._finish_reason(update),
        }
        if self._body.return_token_ids:
            start = generation.prompt_length + update.first_token
            choice["token_ids"] = generation.token_ids[start : start + len(update.pieces)]
        return choice

    def _usage(self) -> Json:
        firsts = self._generations[:: self._body.n]  # a prompt counts once
        read = sum(x.prompt_length for x in firsts)
        written = sum(len(x.token_ids) - x.prompt_length for x in self._generations)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in firsts)},
        }

    def _failure(self) -> ApiError | None:
        reason = next((x.error for x in self._generations if x.error), None)
        return ApiError(500, reason, code="generation_failed") if reason else None

    def _token_bytes(self, token: int) -> bytes:
        if not self._replies.encoder.assets.tokenizer:
            return f"token_id:{token}".encode()
        return self._replies.vocabulary.token_bytes[token]


class ChatWriter(Writer):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body, job: Job, replies: Replies, model_name: str) -> None:
        super().__init__(body, job, replies, model_name)
        self._calls = [0] * len(job.generations)  # written so far, in each choice

    def _streamed(self, update: Update) -> Iterator[Json]:
        if update.first_token == 0:
            delta = {"role": "assistant", "content": ""}
            yield {"index": update.choice, "delta": delta, "logprobs": None, "finish_reason": None}
        yield from super()._streamed(update)

    def _text(self, update: Update, is_whole: bool) -> Json:
        said: Json = {}
        for part in (part for piece in update.pieces for part in piece.parts):
            if isinstance(part, Text):
                key = "reasoning_content" if part.section == "reasoning" else "content"
                said[key] = said.get(key, "") + part.text
            else:
                place = {} if is_whole else {"index": self._calls[update.choice]}
                said.setdefault("tool_calls", []).append(place | _tool_call(part))
                self._calls[update.choice] += 1
        if not is_whole:
            return {"delta": said}
        empty = {"content": None if "tool_calls" in said else "", "reasoning_content": None}
        return {"message": {"role": "assistant"} | empty | said}

    def _finish_reason(self, update: Update) -> str | None:
        has_called = update.finish_reason == "stop" and self._calls[update.choice]
        return "tool_calls" if has_called else update.finish_reason

    def _logprobs(self, update: Update) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        return {
            "content": [
                entry(x.token_id, x.logprob) | {"top_logprobs": [entry(*y) for y in x.top.items()]}
                for x in (piece.logprobs for piece in update.pieces)
                if x
            ]
        }


class CompletionWriter(Writer):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, job: Job, replies: Replies, model_name: str) -> None:
        super().__init__(body, job, replies, model_name)
        prompts = body.prompts if body.echo else []
        texts = [x if isinstance(x, str) else self._decoded(x) for x in prompts]
        self._echoes = dict(enumerate(text for text in texts for _ in range(body.n)))
        self._offsets = [0] * len(job.generations)  # characters so far, in each choice

    def _text(self, update: Update, is_whole: bool) -> Json:
        return {
            "text": self._echoes.pop(update.choice, "") + "".join(x.text for x in update.pieces)
        }

    def _logprobs(self, update: Update) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for x in filter(None, (piece.logprobs for piece in update.pieces)):
            token, top = self._token_name(x.token_id), x.top | {x.token_id: x.logprob}
            columns["tokens"].append(token)
            columns["token_logprobs"].append(x.logprob)
            columns["top_logprobs"].append({self._token_name(y): top[y] for y in top})
            columns["text_offset"].append(self._offsets[update.choice])
            self._offsets[update.choice] += len(
                self._token_bytes(x.token_id).decode(errors="replace")
            )
        return columns

    def _token_name(self, token: int) -> str:
        """Here tokens are keys, so those that are parts of a character must be told apart."""
        data = self._token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _decoded(self, token_ids: Any) -> str:
        return self._replies.encoder.tokenizer.decode(token_ids)


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _event(value: Json) -> str:
    """In ASCII, since some clients take U+2028 and its like for the end of a line."""
    return f"data: {json.dumps(value)}\n\n"
