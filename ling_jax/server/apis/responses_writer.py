"""Writes the responses of OpenAI's /v1/responses."""

import time
from collections.abc import Iterator
from itertools import count

from ling_jax.llm.request_builder import RequestBuilder
from ling_jax.server.apis.blocks import Block, BlockWriter
from ling_jax.server.apis.body import Json
from ling_jax.server.apis.responses_body import ResponsesBody
from ling_jax.server.errors import ApiError
from ling_jax.server.worker import Job

_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
_REPEATED = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}


class ResponsesWriter(BlockWriter[ResponsesBody]):
    """Writes each block as an output item."""

    def __init__(
        self, body: ResponsesBody, job: Job, builder: RequestBuilder, model_name: str
    ) -> None:
        super().__init__(body, job, builder, model_name)
        self._created_at = int(time.time())
        self._sequence_numbers = count()
        self._has_started = False

    def _event(self, value: Json) -> str:
        return super()._event(value | {"sequence_number": next(self._sequence_numbers)})

    def _reply_started(self) -> Iterator[Json]:
        self._has_started = True
        response = self._response("in_progress")
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def _block_opened(self, block: Block) -> Iterator[Json]:
        item = _item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.section != "call":
            yield _about(block, "content_part.added", part=_part(block))

    def _block_grew(self, block: Block, text: str) -> Iterator[Json]:
        yield _about(block, f"{_EVENT_NAMES[block.section]}.delta", delta=text)

    def _block_closed(self, block: Block) -> Iterator[Json]:
        done = f"{_EVENT_NAMES[block.section]}.done"
        if block.start:
            yield _about(block, done, name=block.start.name, arguments=block.text)
        else:
            yield _about(block, done, text=block.text)
            yield _about(block, "content_part.done", part=_part(block))
        item = _item(block, self._status_of(block, is_last=self._has_ended))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _reply_ended(self) -> Iterator[Json]:
        response = self._finished_reply()
        yield {"type": f"response.{response['status']}", "response": response}

    def _failure_events(self, failure: ApiError) -> Iterator[str]:
        if not self._has_started:  # clients take no other event first
            yield from map(self._event, self._reply_started())
        error = {"code": "server_error", "message": str(failure)}
        response = self._response("failed") | {"error": error}
        yield self._event({"type": "response.failed", "response": response})

    def _finished_reply(self) -> Json:
        is_cut_short = self._request.finish_reason == "length"
        output = [_item(x, self._status_of(x, is_last=x is self._blocks[-1])) for x in self._blocks]
        return self._response("incomplete" if is_cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": output,
            "usage": self._usage(),
        }

    def _status_of(self, block: Block, is_last: bool) -> str:
        if block.section == "call":
            return "completed" if block.call else "incomplete"
        is_cut_short = is_last and self._request.finish_reason == "length"
        return "incomplete" if is_cut_short else "completed"

    def _response(self, status: str) -> Json:
        """Returns the response object with no output."""
        params = self._generation.sampler.params
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self._model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **self._body.model_dump(include=_REPEATED),
        }

    def _usage(self) -> Json:
        generation = self._generation
        cached = {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": generation.prompt_length,
            "input_tokens_details": cached,
            "output_tokens": self._request.reply_length,
            "output_tokens_details": {"reasoning_tokens": self._decoder.reasoning_tokens},
            "total_tokens": generation.prompt_length + self._request.reply_length,
        }


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.section] + block.id


def _item(block: Block, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    if start := block.start:
        call = {"call_id": start.id or f"call_{block.id}", "name": start.name}
        return item | {"type": "function_call", **call, "arguments": block.text}
    content = [_part(block)] if block.pieces else []
    if block.section == "reasoning":
        return {**item, "type": "reasoning", "summary": [], "content": content}
    return {**item, "type": "message", "role": "assistant", "content": content}


def _part(block: Block) -> Json:
    if block.section == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _about(block: Block, name: str, /, **fields: object) -> Json:
    """Returns an event about the text of an item."""
    event: Json = {
        "type": f"response.{name}",
        "item_id": _item_id(block),
        "output_index": block.index,
    }
    if block.section != "call":
        event["content_index"] = 0
    if name.startswith("output_text"):
        event["logprobs"] = []
    return event | fields
