"""The Python API: a loaded model, the prompts that it takes and the outputs that it gives."""

from ling_jax.llm.llm import LLM

__all__ = ["LLM"]
