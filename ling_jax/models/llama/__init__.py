"""Llama-style models, such as Llama 2 and 3 and SmolLM2: attention and an MLP in every layer."""

from ling_jax.models.family import Family, TensorNames
from ling_jax.models.llama.config import parse_config, shrink
from ling_jax.models.llama.model import Llama

FAMILY = Family(
    name="Llama",
    architectures=("LlamaForCausalLM",),
    parse_config=parse_config,
    build=Llama,
    tensors=TensorNames(renames={"mixer": "self_attn"}),
    shrink=shrink,
)
