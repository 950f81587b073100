"""Moonshot AI's Kimi-Linear: KDA layers, MLA layers with no rotation, and a mixture of experts."""

from ling_jax.models.family import Family
from ling_jax.models.kimi_linear.chat import CHAT_FORMAT
from ling_jax.models.kimi_linear.config import parse_config, shrink
from ling_jax.models.kimi_linear.model import Kimi
from ling_jax.models.kimi_linear.tensors import KimiTensors

FAMILY = Family(
    name="Kimi-Linear",
    architectures=("KimiLinearForCausalLM",),
    parse_config=parse_config,
    build=Kimi,
    tensors=KimiTensors(float32=("A_log", "dt_bias")),
    chat_format=CHAT_FORMAT,
    shrink=shrink,
)
