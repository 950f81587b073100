"""Ant Group's Ling-3.0 models in JAX."""

from ling_jax import kernels
from ling_jax.chat.reply import Text
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.errors import LingError
from ling_jax.llm import LLM
from ling_jax.llm.outputs import Output, Stream
from ling_jax.llm.prompts import Conversation
from ling_jax.sampling import SamplingParams, TokenLogprobs

__all__ = [
    "LLM",
    "Conversation",
    "LingError",
    "Output",
    "SamplingParams",
    "Stream",
    "Text",
    "TokenLogprobs",
    "ToolCall",
    "kernels",
]
