"""Ling-2.6's chat format. It has Ling-3.0's roles and JSON tool calls, and thinks only if asked."""

from ling_jax.chat.format import ChatFormat
from ling_jax.chat.registry import REASONING_PARSERS, TOOL_CALL_PARSERS
from ling_jax.models.ling3.chat import CHAT_FORMAT as LING3

CHAT_FORMAT = ChatFormat(
    end_tokens=LING3.end_tokens,
    reserved_strings=LING3.reserved_strings,
    reply_tags=LING3.reply_tags,
    reasoning=REASONING_PARSERS["qwen3"],
    tool_syntax=TOOL_CALL_PARSERS["hermes"],
    thinks_by_default=False,
)
