"""Qwen3's chat format. The model opens its own reasoning, and tool calls are JSON objects."""

from ling_jax.chat.format import ChatFormat, Reasoning
from ling_jax.chat.tool_calls.json_object import JsonSyntax

CHAT_FORMAT = ChatFormat(
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    reserved_strings=("<|im_start|>", "<|im_end|>"),
    reply_tags=(
        *("<think>", "</think>"),
        *("<tool_call>", "</tool_call>"),
        *("<tool_response>", "</tool_response>"),
    ),
    reasoning=Reasoning(opened_by_model=True),
    tool_syntax=JsonSyntax(),
)
