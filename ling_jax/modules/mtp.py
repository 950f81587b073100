"""The multi-token prediction layer, which drafts the token after next."""

import jax.numpy as jnp
from jax import Array

from ling_jax.config import Config
from ling_jax.kernels.operations import Operations
from ling_jax.modules.basic import Linear, RMSNorm
from ling_jax.modules.layer import Layer
from ling_jax.modules.step import LayerCache, Step


class MTP(Layer):
    """Always MLA and experts. Checkpoints store it as one more layer after the main stack."""

    def __init__(self, config: Config, ops: Operations) -> None:
        super().__init__(config, ops, config.num_hidden_layers, mla=True, dense=False)
        embed = ("embed", config.hidden_size)
        self.enorm, self.hnorm, self.final_layernorm = (
            RMSNorm(embed, config.rms_norm_eps) for _ in range(3)
        )
        self.eh_proj = Linear(ops, (None, 2 * config.hidden_size), embed)

    def draft(
        self, next_embedding: Array, hidden: Array, step: Step, cache: LayerCache
    ) -> tuple[Array, LayerCache]:
        """`hidden` is the main stack's output after its final norm. All are [tokens, embed]."""
        joined = jnp.concatenate([self.enorm(next_embedding), self.hnorm(hidden)], axis=-1)
        u, cache = self(self.eh_proj(joined), step, cache)
        return self.final_layernorm(u), cache
