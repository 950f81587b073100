"""Alibaba's Qwen3, dense or with experts: a Llama whose queries and keys are normalised."""

from ling_jax.models.family import Family, TensorNames
from ling_jax.models.qwen3.chat import CHAT_FORMAT
from ling_jax.models.qwen3.config import DENSE, MOE, parse_config, shrink
from ling_jax.models.qwen3.model import Qwen3

FAMILY = Family(
    name="Qwen3",
    architectures=(DENSE, MOE),
    parse_config=parse_config,
    build=Qwen3,
    tensors=TensorNames(renames={"mixer": "self_attn"}),
    chat_format=CHAT_FORMAT,
    shrink=shrink,
)
