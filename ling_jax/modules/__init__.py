"""Flax NNX layers that initialise themselves and run on plain [batch, time, hidden] arrays."""

from ling_jax.kernels.activation import Situ, SwiGlu
from ling_jax.modules.attention_residual import AttentionResidual, AttentionResidualLayer
from ling_jax.modules.base import FeedForward, ImageEncoder, Module, StatefulModule, Stream
from ling_jax.modules.basic import Embedding, LayerNorm, Linear, RMSNorm, ZeroCentredRMSNorm
from ling_jax.modules.cache import per_page, per_sequence
from ling_jax.modules.convolution import ShortConvolution
from ling_jax.modules.gated_delta import GatedDeltaNet
from ling_jax.modules.gqa import GQA
from ling_jax.modules.indexer import Indexer
from ling_jax.modules.kda import KDA
from ling_jax.modules.layer import DecoderLayer
from ling_jax.modules.lightning import LightningAttention
from ling_jax.modules.mla import MLA
from ling_jax.modules.mlp import MLP
from ling_jax.modules.moe import LatentProjection, MoE, Routing
from ling_jax.modules.mtp import MTP
from ling_jax.modules.rope import Rope
from ling_jax.modules.step import Step

__all__ = [
    "GQA",
    "KDA",
    "MLA",
    "MLP",
    "MTP",
    "AttentionResidual",
    "AttentionResidualLayer",
    "DecoderLayer",
    "Embedding",
    "FeedForward",
    "GatedDeltaNet",
    "ImageEncoder",
    "Indexer",
    "LatentProjection",
    "LayerNorm",
    "LightningAttention",
    "Linear",
    "MoE",
    "Module",
    "RMSNorm",
    "Rope",
    "Routing",
    "ShortConvolution",
    "Situ",
    "StatefulModule",
    "Step",
    "Stream",
    "SwiGlu",
    "ZeroCentredRMSNorm",
    "per_page",
    "per_sequence",
]
