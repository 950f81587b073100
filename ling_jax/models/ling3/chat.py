"""Ling-3.0's chat format. The prompt opens the reasoning, and tool calls are key-value pairs."""

from ling_jax.chat.format import ChatFormat, SamplingDefaults
from ling_jax.chat.registry import REASONING_PARSERS, TOOL_CALL_PARSERS

CHAT_FORMAT = ChatFormat(
    end_tokens=("<|role_end|>", "<|endoftext|>"),
    reserved_strings=("<role>", "</role>", "<|role_end|>"),
    reply_tags=(
        *("<think>", "</think>"),
        *("<tool_call>", "</tool_call>"),
        *("<tool_response>", "</tool_response>"),
        *("<arg_key>", "</arg_key>"),
        *("<arg_value>", "</arg_value>"),
    ),
    reasoning=REASONING_PARSERS["ling3"],
    tool_syntax=TOOL_CALL_PARSERS["ling3"],
    # These are the values that the model's makers recommend.
    sampling=SamplingDefaults(
        do_sample=True,
        temperature=0.6,
        top_p=0.95,
        top_k=0,
        read_from_checkpoint=("temperature", "top_p", "top_k"),
    ),
)
