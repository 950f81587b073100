"""Model families, and what a package outside this one needs to add its own."""

from ling_jax.chat.format import ChatFormat
from ling_jax.images.processor import ImageProcessor
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import ModelConfig, common_fields
from ling_jax.models.family import Family, Fusion, TensorNames
from ling_jax.models.keys import ConfigKeys

__all__ = [
    "CausalLM",
    "ChatFormat",
    "ConfigKeys",
    "Family",
    "Fusion",
    "ImageProcessor",
    "ModelConfig",
    "TensorNames",
    "common_fields",
]
