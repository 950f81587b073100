"""Alibaba's Qwen3.5, dense or with experts, for text: Qwen3-Next's layers under other names."""

from ling_jax.models.family import Family
from ling_jax.models.qwen3_5.chat import CHAT_FORMAT
from ling_jax.models.qwen3_5.config import DENSE, MOE, parse_config
from ling_jax.models.qwen3_5.tensors import RENAMES, Qwen35Tensors
from ling_jax.models.qwen3_next.config import shrink
from ling_jax.models.qwen3_next.model import Qwen3Next

FAMILY = Family(
    name="Qwen3.5",
    architectures=(*DENSE, *MOE),
    parse_config=parse_config,
    build=Qwen3Next,
    tensors=Qwen35Tensors(
        renames=RENAMES, float32=("A_log", "linear_attn.norm.weight"), stacks_experts=True
    ),
    chat_format=CHAT_FORMAT,
    shrink=shrink,
)
