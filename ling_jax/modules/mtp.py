"""The multi-token prediction layer (MTP; DeepSeek-V3, arXiv:2412.19437)."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from ling_jax.modules.base import Cache, FeedForward, StatefulModule
from ling_jax.modules.basic import Linear, RMSNorm
from ling_jax.modules.layer import DecoderLayer
from ling_jax.modules.step import Step


class MTP(DecoderLayer[Cache]):
    """A decoder layer that drafts the token after next.

    Its input is [..., 2 * hidden_size]: the next token's embedding, and then the main stack's
    output after its final norm. Its output is [..., hidden_size], ready for the output head.
    """

    def __init__(
        self,
        hidden_size: int,
        mixer: StatefulModule[Cache],
        mlp: FeedForward,
        *,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(hidden_size, mixer, mlp, epsilon=epsilon, rngs=rngs)
        self.enorm = RMSNorm(hidden_size, epsilon=epsilon, rngs=rngs)
        self.hnorm = RMSNorm(hidden_size, epsilon=epsilon, rngs=rngs)
        self.eh_proj = Linear(2 * hidden_size, hidden_size, axes=(None, "embed"), rngs=rngs)
        self.final_layernorm = RMSNorm(hidden_size, epsilon=epsilon, rngs=rngs)

    def forward(self, x: Array, step: Step, cache: Cache) -> tuple[Array, Cache]:
        next_embedding, hidden = jnp.split(x, 2, axis=-1)
        joined = jnp.concatenate([self.enorm(next_embedding), self.hnorm(hidden)], axis=-1)
        y, cache = super().forward(self.eh_proj(joined), step, cache)
        return self.final_layernorm(y), cache
