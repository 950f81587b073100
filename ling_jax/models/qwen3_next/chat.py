"""Qwen3-Next's chat format. It is Qwen3's, but a tool call also ends reasoning that is open."""

from dataclasses import replace

from ling_jax.chat.registry import REASONING_PARSERS
from ling_jax.models.qwen3.chat import CHAT_FORMAT as QWEN3

CHAT_FORMAT = replace(QWEN3, reasoning=REASONING_PARSERS["qwen3"])
