"""Writes the responses of Anthropic's /v1/messages."""

from collections.abc import Iterator

from ling_jax.server.apis.blocks import Block, BlockWriter
from ling_jax.server.apis.body import Json
from ling_jax.server.apis.messages_body import MessagesBody
from ling_jax.server.errors import ApiError

# For each section, the type of a delta and the key of its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(BlockWriter[MessagesBody]):
    """Writes each block as a content block.

    Some clients drop thinking that has no signature, so it gets the block's id as one.
    """

    def _reply_started(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(output_tokens=0)}

    def _block_opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def _block_grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.section]
        yield _delta(block, {"type": kind, key: text})

    def _block_closed(self, block: Block) -> Iterator[Json]:
        if block.section == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": block.id})
        yield {"type": "content_block_stop", "index": block.index}

    def _reply_ended(self) -> Iterator[Json]:
        usage = self._usage(self._request.reply_length)
        yield {"type": "message_delta", "delta": self._ending(), "usage": usage}
        yield {"type": "message_stop"}

    def _failure_events(self, failure: ApiError) -> Iterator[str]:
        yield self._event(failure.anthropic_body)

    def _finished_reply(self) -> Json:
        content = [_content(block) for block in self._blocks]
        return self._message(self._request.reply_length) | self._ending() | {"content": content}

    def _message(self, output_tokens: int) -> Json:
        """Returns the message with no content."""
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(output_tokens),
        }

    def _ending(self) -> Json:
        stop_string = self._decoder.stop_string
        if self._request.finish_reason == "length":
            reason = "max_tokens"
        elif stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.call for block in self._blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self, output_tokens: int) -> Json:
        """In this API, `input_tokens` leaves out those that a cache supplied."""
        cached = self._generation.cached_tokens
        return {
            "input_tokens": self._generation.prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }


def _content(block: Block) -> Json:
    if start := block.start:
        arguments = block.call.arguments if block.call else {}
        call_id = start.id or f"toolu_{block.id}"
        return {"type": "tool_use", "id": call_id, "name": start.name, "input": arguments}
    if block.section == "reasoning":
        signature = block.id if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
