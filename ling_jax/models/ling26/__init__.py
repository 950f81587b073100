"""Ant Group's Ling-2.6: lightning attention and MLA layers, with a mixture of experts."""

from ling_jax.models.family import Family
from ling_jax.models.ling3.config import shrink
from ling_jax.models.ling26.chat import CHAT_FORMAT
from ling_jax.models.ling26.config import parse_config
from ling_jax.models.ling26.model import Ling26
from ling_jax.models.ling26.tensors import Ling26Tensors

FAMILY = Family(
    name="Ling-2.6",
    architectures=("BailingMoeV2_5ForCausalLM",),
    parse_config=parse_config,
    build=Ling26,
    tensors=Ling26Tensors(
        renames={"embed_tokens": "word_embeddings", "mixer": "attention"}, float32=("expert_bias",)
    ),
    chat_format=CHAT_FORMAT,
    shrink=shrink,
)
