"""One layer of a decoder stack."""

import jax
from flax import nnx
from jax import Array

from ling_jax.kernels.rows import Rows
from ling_jax.modules.base import Cache, FeedForward, StatefulModule
from ling_jax.modules.basic import RMSNorm
from ling_jax.modules.cache import CacheSpecs
from ling_jax.modules.step import Step


class DecoderLayer(StatefulModule[Cache]):
    """A token mixer and then a feed-forward, each behind an RMS norm and added to the residual.

    Args:
        mixer: Such as `KDA`, `MLA` or `GQA`.
        mlp: Such as `MLP` or `MoE`.
        norm: The class of the two norms.
    """

    splits_sequences = True  # as far as its mixer does

    def __init__(
        self,
        hidden_size: int,
        mixer: StatefulModule[Cache],
        mlp: FeedForward,
        *,
        norm: type[RMSNorm] = RMSNorm,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.input_layernorm = norm(hidden_size, epsilon=epsilon, rngs=rngs)
        self.mixer = mixer
        self.post_attention_layernorm = norm(hidden_size, epsilon=epsilon, rngs=rngs)
        self.mlp = mlp

    def forward(self, x: Array, step: Step, cache: Cache) -> tuple[Array, Cache]:
        with jax.named_scope(self.mixer.scope):
            mixed, cache = self.mixer.forward(self.input_layernorm(x), step, cache)
            x = x + mixed
        with jax.named_scope(self.mlp.scope):
            x = x + self.mlp.forward(self.post_attention_layernorm(x), step.rows)
        return x, cache

    def cache_spec(self, drafts: int) -> CacheSpecs:
        return self.mixer.cache_spec(drafts)

    def commit(self, rows: Rows, cache: Cache) -> Cache:
        with jax.named_scope(self.mixer.scope):
            return self.mixer.commit(rows, cache)
