"""Attention residuals, which replace the residual sum in Kimi K3.

The layers form blocks. Each token keeps the sum of every finished block's outputs, its embedding
first, and a running sum of the current block's. A mixer or a feed-forward reads a mixture of those
vectors v, by a query that it has learned:

    input = sum over v of softmax(RMSNorm(v) . query) * v
"""

from functools import reduce

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from ling_jax.modules.base import Cache, FeedForward, Module, StatefulModule, Stream, traced_once
from ling_jax.modules.basic import Linear, RMSNorm
from ling_jax.modules.layer import DecoderLayer
from ling_jax.modules.parameters import SLICED
from ling_jax.modules.step import Step


class AttentionResidual(Module):
    """Maps a stream to the mixture of its finished blocks and its running sum, in float32."""

    scope = "residual"

    def __init__(self, hidden_size: int, *, epsilon: float = 1e-6, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(hidden_size, epsilon=epsilon, rngs=rngs)
        self.proj = Linear(hidden_size, 1, usage=SLICED, rngs=rngs)

    @jax.named_scope(scope)
    def __call__(self, stream: Stream) -> Array:
        if not stream.saved:
            return stream.hidden
        vectors = [x.astype(jnp.float32) for x in (*stream.saved, stream.hidden)]
        query = self.norm.weight[...] * self.proj.weight.as_weight().dequantised()[0]
        scores = [self._score(vector, query) for vector in vectors]

        # The softmax runs over a list, since stacking the vectors would copy them all.
        highest = reduce(jnp.maximum, scores)
        weights = [jnp.exp(score - highest) for score in scores]
        total = reduce(jnp.add, weights)
        return reduce(jnp.add, (w / total * v for w, v in zip(weights, vectors, strict=True)))

    def _score(self, vector: Array, query: Array) -> Array:
        """The norm's factor is one number for each token, so it is applied after the product."""
        mean_square = jnp.mean(vector * vector, axis=-1, keepdims=True)
        product = jnp.sum(vector * query, axis=-1, keepdims=True)
        return product * lax.rsqrt(mean_square + self.norm.epsilon)


class AttentionResidualLayer(DecoderLayer[Cache]):
    """A decoder layer whose mixer and feed-forward each read an `AttentionResidual`.

    Args:
        starts_block: The running sum that reaches this layer is saved, and a new one begins.
    """

    def __init__(
        self,
        hidden_size: int,
        mixer: StatefulModule[Cache],
        mlp: FeedForward,
        *,
        starts_block: bool,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(hidden_size, mixer, mlp, epsilon=epsilon, rngs=rngs)
        self.starts_block = starts_block
        self.saved_arrays = int(starts_block)
        self.self_attention_res = AttentionResidual(hidden_size, epsilon=epsilon, rngs=rngs)
        self.mlp_res = AttentionResidual(hidden_size, epsilon=epsilon, rngs=rngs)

    def forward(self, x: Array, step: Step, cache: Cache) -> tuple[Array, Cache]:
        """Runs as the first layer of a stack would, and returns the running sum."""
        stream, cache = self.advance(Stream(x), step, cache)
        return stream.hidden, cache

    def advance(self, stream: Stream, step: Step, cache: Cache) -> tuple[Stream, Cache]:
        # A layer is traced again for each count of saved blocks, but its two large parts are not.
        x = self.self_attention_res(stream)
        with jax.named_scope(self.mixer.scope):
            mixed, cache = traced_once(self.mixer.forward, self.input_layernorm(x), step, cache)
            if self.starts_block:
                stream = Stream(mixed, (*stream.saved, stream.hidden.astype(self.dtype)))
            else:
                stream = Stream(stream.hidden + mixed, stream.saved)
        x = self.mlp_res(stream)
        with jax.named_scope(self.mlp.scope):
            y = traced_once(self.mlp.forward, self.post_attention_layernorm(x), step.rows)
            return Stream(stream.hidden + y, stream.saved), cache
