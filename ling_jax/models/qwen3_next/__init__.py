"""Alibaba's Qwen3-Next: gated delta rule and gated attention layers, with a mixture of experts."""

from ling_jax.models.family import Family
from ling_jax.models.qwen3_next.chat import CHAT_FORMAT
from ling_jax.models.qwen3_next.config import parse_config, shrink
from ling_jax.models.qwen3_next.model import Qwen3Next
from ling_jax.models.qwen3_next.tensors import RENAMES, Qwen3NextTensors

FAMILY = Family(
    name="Qwen3-Next",
    architectures=("Qwen3NextForCausalLM",),
    parse_config=parse_config,
    build=Qwen3Next,
    tensors=Qwen3NextTensors(renames=RENAMES),
    chat_format=CHAT_FORMAT,
    shrink=shrink,
)
