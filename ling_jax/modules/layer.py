"""One layer of the stack: a token mixer, then a feed-forward, each behind a norm."""

from typing import Any

import jax
from flax import nnx
from jax import Array

from ling_jax.config import Config
from ling_jax.kernels.operations import Operations
from ling_jax.modules.basic import RMSNorm
from ling_jax.modules.kda import KDA
from ling_jax.modules.mla import MLA
from ling_jax.modules.moe import MLP, MoE
from ling_jax.modules.step import LayerCache, Step


class Layer(nnx.Module):
    def __init__(self, config: Config, ops: Operations, index: int, mla: bool, dense: bool) -> None:
        embed = ("embed", config.hidden_size)
        self.input_layernorm = RMSNorm(embed, config.rms_norm_eps)
        self.attention: Any = MLA(config, ops, index) if mla else KDA(config, ops)
        self.post_attention_layernorm = RMSNorm(embed, config.rms_norm_eps)
        self.mlp = (
            MLP(config, ops, config.intermediate_size, None) if dense else MoE(config, ops, index)
        )

    def __call__(self, h: Array, step: Step, cache: LayerCache) -> tuple[Array, LayerCache]:
        # Profiles and plans divide their time by these names.
        with jax.named_scope("mla" if isinstance(self.attention, MLA) else "kda"):
            mixed, cache = self.attention(self.input_layernorm(h), step, cache)
            h = h + mixed
        with jax.named_scope("moe"):
            x = self.post_attention_layernorm(h)
            h = h + (self.mlp(x, step.rows) if isinstance(self.mlp, MoE) else self.mlp(x))
        return h, cache
