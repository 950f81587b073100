"""Ling-3.0, Llama and Qwen3 models in JAX, on a CPU, an accelerator or an emulated Ascend."""

from ling_jax import kernels
from ling_jax.chat.reply import Text
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.checkpoint.api import create_model, load_model, save_model
from ling_jax.errors import LingError
from ling_jax.llm import LLM
from ling_jax.llm.outputs import Output, Stream
from ling_jax.llm.prompts import Conversation, ImagePrompt
from ling_jax.models.registry import register_model
from ling_jax.sampling import SamplingParams, TokenLogprobs

__all__ = [
    "LLM",
    "Conversation",
    "ImagePrompt",
    "LingError",
    "Output",
    "SamplingParams",
    "Stream",
    "Text",
    "TokenLogprobs",
    "ToolCall",
    "create_model",
    "kernels",
    "load_model",
    "register_model",
    "save_model",
]
