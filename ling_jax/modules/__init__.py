"""Flax NNX layers that initialise themselves and run on plain [batch, time, hidden] arrays."""

from ling_jax.modules.base import FeedForward, Module, StatefulModule
from ling_jax.modules.basic import Embedding, LayerNorm, Linear, RMSNorm, ZeroCentredRMSNorm
from ling_jax.modules.cache import per_page, per_sequence
from ling_jax.modules.gqa import GQA
from ling_jax.modules.indexer import Indexer
from ling_jax.modules.kda import KDA, ShortConvolution
from ling_jax.modules.layer import DecoderLayer
from ling_jax.modules.mla import MLA
from ling_jax.modules.mlp import MLP
from ling_jax.modules.moe import MoE, Routing
from ling_jax.modules.mtp import MTP
from ling_jax.modules.rope import Rope
from ling_jax.modules.step import Step

__all__ = [
    "GQA",
    "KDA",
    "MLA",
    "MLP",
    "MTP",
    "DecoderLayer",
    "Embedding",
    "FeedForward",
    "Indexer",
    "LayerNorm",
    "Linear",
    "MoE",
    "Module",
    "RMSNorm",
    "Rope",
    "Routing",
    "ShortConvolution",
    "StatefulModule",
    "Step",
    "ZeroCentredRMSNorm",
    "per_page",
    "per_sequence",
]
