"""Writes replies in the format of OpenAI's API, whole or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ling_jax.chat.reply import Text
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.llm.request_builder import RequestBuilder
from ling_jax.server.errors import ApiError
from ling_jax.server.protocol import Body, CompletionBody
from ling_jax.server.worker import Job, Update

Json = dict[str, Any]


class Writer(ABC):
    """Writes one job's response. A whole reply and a streamed one are made of the same pieces."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: Body, job: Job, builder: RequestBuilder, model_name: str) -> None:
        self._body = body
        self._job = job
        self._builder = builder
        self._generations = job.generations
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self) -> Json:
        """Returns the response to a job that has finished."""
        if failure := self._failure():
            raise failure
        choices = []
        for index, generation in enumerate(self._generations):
            update = Update(index, 0, self._job.decoders[index].pieces, generation.finish_reason)
            choices.append(self._choice(update, is_whole=True))
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """Yields an event for each token that adds something. Several may be written together."""
        wants_usage = self._body.stream_options.include_usage
        head = self._head | {"object": self.chunk_kind}
        if wants_usage:
            head["usage"] = None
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
        """Returns the fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, update: Update) -> Json:
        """Returns the `logprobs` field of a choice."""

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
        read = sum(generation.prompt_length for generation in firsts)
        cached = sum(generation.cached_tokens for generation in firsts)
        written = sum(generation.reply_length for generation in self._generations)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _failure(self) -> ApiError | None:
        reason = next(filter(None, (generation.error for generation in self._generations)), None)
        return ApiError(500, reason, code="generation_failed") if reason else None

    def _token_bytes(self, token: int) -> bytes:
        if not self._builder.encoder.assets.tokenizer:
            return f"token_id:{token}".encode()
        return self._builder.vocabulary.token_bytes[token]


class ChatWriter(Writer):
    """Writes the responses of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, body: Body, job: Job, builder: RequestBuilder, model_name: str) -> None:
        super().__init__(body, job, builder, model_name)
        self._calls = [0] * len(job.generations)  # written so far, in each choice

    def _streamed(self, update: Update) -> Iterator[Json]:
        if update.first_token == 0:
            delta = {"role": "assistant", "content": ""}
            yield {"index": update.choice, "delta": delta, "logprobs": None, "finish_reason": None}
        yield from super()._streamed(update)

    def _text(self, update: Update, is_whole: bool) -> Json:
        fields: Json = {}
        for part in (part for piece in update.pieces for part in piece.parts):
            if isinstance(part, Text):
                key = "reasoning_content" if part.section == "reasoning" else "content"
                fields[key] = fields.get(key, "") + part.text
            else:
                place = {} if is_whole else {"index": self._calls[update.choice]}
                fields.setdefault("tool_calls", []).append(place | _tool_call(part))
                self._calls[update.choice] += 1
        if not is_whole:
            return {"delta": fields}
        empty = {"content": None if "tool_calls" in fields else "", "reasoning_content": None}
        return {"message": {"role": "assistant"} | empty | fields}

    def _finish_reason(self, update: Update) -> str | None:
        has_called = update.finish_reason == "stop" and self._calls[update.choice]
        return "tool_calls" if has_called else update.finish_reason

    def _logprobs(self, update: Update) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        content = []
        for chosen in filter(None, (piece.logprobs for piece in update.pieces)):
            top = [entry(token, logprob) for token, logprob in chosen.top.items()]
            content.append(entry(chosen.token_id, chosen.logprob) | {"top_logprobs": top})
        return {"content": content}


class CompletionWriter(Writer):
    """Writes the responses of /v1/completions."""

    id_prefix = "cmpl"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(
        self, body: CompletionBody, job: Job, builder: RequestBuilder, model_name: str
    ) -> None:
        super().__init__(body, job, builder, model_name)
        prompts = body.prompts if body.echo else []
        texts = [self._prompt_text(prompt) for prompt in prompts]
        self._echoes = dict(enumerate(text for text in texts for _ in range(body.n)))
        self._offsets = [0] * len(job.generations)  # characters so far, in each choice

    def _text(self, update: Update, is_whole: bool) -> Json:
        echo = self._echoes.pop(update.choice, "")
        return {"text": echo + "".join(piece.text for piece in update.pieces)}

    def _logprobs(self, update: Update) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for chosen in filter(None, (piece.logprobs for piece in update.pieces)):
            top = chosen.top | {chosen.token_id: chosen.logprob}
            columns["tokens"].append(self._token_name(chosen.token_id))
            columns["token_logprobs"].append(chosen.logprob)
            columns["top_logprobs"].append({self._token_name(token): top[token] for token in top})
            columns["text_offset"].append(self._offsets[update.choice])
            text = self._token_bytes(chosen.token_id).decode(errors="replace")
            self._offsets[update.choice] += len(text)
        return columns

    def _token_name(self, token: int) -> str:
        """Returns a token's text as a key. Parts of a character are escaped, to keep them apart."""
        data = self._token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _prompt_text(self, prompt: Any) -> str:
        return prompt if isinstance(prompt, str) else self._builder.encoder.tokenizer.decode(prompt)


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    call_id = call.id or f"call_{uuid.uuid4().hex[:24]}"
    return {"id": call_id, "type": "function", "function": function}


def _event(value: Json) -> str:
    """Formats an event in ASCII, since some clients take U+2028 for the end of a line."""
    return f"data: {json.dumps(value)}\n\n"
