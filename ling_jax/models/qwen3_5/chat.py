"""Qwen3.5's chat format. The prompt opens the reasoning, and tool calls are XML-like tags."""

from dataclasses import replace

from ling_jax.chat.registry import REASONING_PARSERS, TOOL_CALL_PARSERS
from ling_jax.models.qwen3.chat import CHAT_FORMAT as QWEN3

CHAT_FORMAT = replace(
    QWEN3,
    reasoning=REASONING_PARSERS["qwen3"],
    tool_syntax=TOOL_CALL_PARSERS["qwen3_xml"],
    thinks_by_default=None,  # some releases' templates think only when asked to
)
