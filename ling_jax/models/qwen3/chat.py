"""Qwen3's chat format. The model opens its own reasoning, and tool calls are JSON objects."""

from ling_jax.chat.format import ChatFormat
from ling_jax.chat.registry import REASONING_PARSERS, TOOL_CALL_PARSERS

CHAT_FORMAT = ChatFormat(
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    reserved_strings=("<|im_start|>", "<|im_end|>"),
    reply_tags=(
        *("<think>", "</think>"),
        *("<tool_call>", "</tool_call>"),
        *("<tool_response>", "</tool_response>"),
    ),
    reasoning=REASONING_PARSERS["deepseek_r1"],
    tool_syntax=TOOL_CALL_PARSERS["hermes"],
)
