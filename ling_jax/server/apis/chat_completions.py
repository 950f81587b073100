"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ling_jax.chat.reply import Part, Text
from ling_jax.chat.tool_calls.streaming import ArgumentDelta, CallStart, to_json
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.llm.prompts import Conversation
from ling_jax.server.apis.body import Items, Json, Length, Strict, Tools, Top
from ling_jax.server.apis.choices import ChoicesBody, ChoicesWriter
from ling_jax.server.apis.writer import new_id
from ling_jax.server.errors import ApiError
from ling_jax.server.request import ReplyRequest
from ling_jax.server.worker import Update


class ChatPrompt(Strict):
    """The parameters that decide a chat's prompt. /tokenize takes them too."""

    messages: Items[Json]
    tools: Tools[Json] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        """Returns the prompt."""
        if any(tool.get("type", "function") != "function" for tool in self.tools or ()):
            raise ApiError(400, "Only tools of the type `function` are supported.", param="tools")
        return Conversation(
            [_for_template(message) for message in self.messages],
            self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )


def _for_template(message: Json) -> Json:
    """Renames the `developer` role and the `reasoning` key to the names that templates know."""
    if message.get("role") == "developer":
        return {**message, "role": "system"}
    if message.get("reasoning") and not message.get("reasoning_content"):
        return {**message, "reasoning_content": message["reasoning"]}
    return message


class ChatBody(ChoicesBody, ChatPrompt):
    """The body of a request."""

    neutral = {**ChoicesBody.neutral, "add_special_tokens": False, "include_reasoning": True}  # noqa: RUF012

    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Top = 0

    def translate(self) -> ReplyRequest:
        self._check_prompt_logprobs()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens == 0 and self.prompt_logprobs is None:
            message = "`max_tokens` is 0, so there would be no reply. Raise it."
            raise ApiError(400, message, param="max_tokens")
        sampling = self._sampling(
            self._schema(),
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )
        prompts = [self.conversation()]
        return ReplyRequest(
            self.model, prompts, sampling, max_tokens, n=self.n, is_streamed=self.stream
        )


class ChatWriter(ChoicesWriter[ChatBody]):
    """Writes the response."""

    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    @cached_property
    def _started_calls(self) -> Counter[int]:
        """The calls that each choice has begun to stream."""
        return Counter()

    def _whole(self, updates: list[Update]) -> Json:
        return super()._whole(updates) | self._prompt_fields(0)

    def _streamed(self, update: Update) -> Iterator[Json]:
        if update.first_token == 0:
            delta = {"role": "assistant", "content": ""}
            yield {"index": update.choice, "delta": delta, "logprobs": None, "finish_reason": None}
        yield from super()._streamed(update)

    def _text(self, update: Update, is_whole: bool) -> Json:
        parts = [part for piece in update.pieces for part in piece.parts]
        texts = [part for part in parts if isinstance(part, Text)]
        reasoning = "".join(part.text for part in texts if part.section == "reasoning")
        fields = {
            "content": "".join(part.text for part in texts if part.section == "content"),
            "reasoning_content": reasoning,
            "reasoning": reasoning,  # vLLM's newer name
            "tool_calls": _whole_calls(parts)
            if is_whole
            else self._call_deltas(update.choice, parts),
        }
        given = {key: value for key, value in fields.items() if value}
        if not is_whole:
            return {"delta": given}
        content = None if "tool_calls" in given else ""
        empty = {"content": content, "reasoning_content": None, "reasoning": None}
        return {"message": {"role": "assistant"} | empty | given}

    def _call_deltas(self, choice: int, parts: list[Part]) -> list[Json]:
        """Returns one entry for each call that the parts start or add to."""
        deltas: list[Json] = []
        for part in parts:
            if isinstance(part, CallStart):
                deltas.append({"index": self._started_calls[choice]} | _call(part, arguments=""))
                self._started_calls[choice] += 1
            elif isinstance(part, ArgumentDelta):
                if not deltas:
                    index = self._started_calls[choice] - 1
                    deltas.append({"index": index, "function": {"arguments": ""}})
                deltas[-1]["function"]["arguments"] += part.text
        return deltas

    def _finish_reason(self, update: Update) -> str | None:
        if update.finish_reason != "stop":
            return update.finish_reason
        pieces = self._job.requests[update.choice].decoder.pieces
        parts = (part for piece in pieces for part in piece.parts)
        return "tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop"

    def _logprobs(self, update: Update) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = list(self._token_bytes(token))
            return {"token": self._token_text(token), "logprob": logprob, "bytes": data}

        content = []
        for chosen in filter(None, (piece.logprobs for piece in update.pieces)):
            top = [entry(token, logprob) for token, logprob in chosen.top.items()]
            content.append(entry(chosen.token_id, chosen.logprob) | {"top_logprobs": top})
        return {"content": content}


def _whole_calls(parts: list[Part]) -> list[Json]:
    return [_call(part, to_json(part.arguments)) for part in parts if isinstance(part, ToolCall)]


def _call(call: ToolCall | CallStart, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id or new_id("call_"), "type": "function", "function": function}
