"""The inputs of the linear attentions, whose shapes say which of them is meant."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

Rule = Literal["kda", "gdn", "lightning"]


class Inputs(NamedTuple):
    """What each token gives the recurrence. The leading axes are [tokens] or [batch, time].

    Kimi Delta Attention (KDA) has a decay for each key channel. The gated delta rule (`gdn`) has
    one for each head. Lightning attention has that too, and no `beta`: a token adds k v^T to the
    state, without first taking away what the state recalls for k.
    """

    q: Array  # [..., key heads, key]; consecutive heads share a key head
    k: Array  # [..., key heads, key]
    v: Array  # [..., heads, value]
    g: Array  # [..., heads, key or 1], the log decay
    beta: Array | None  # [..., heads]

    @property
    def rule(self) -> Rule:
        if self.beta is None:
            return "lightning"
        return "kda" if self.g.shape[-1] == self.k.shape[-1] else "gdn"

    @property
    def group(self) -> int:
        """The number of heads that share a key head."""
        return self.v.shape[-2] // self.k.shape[-2]

    def arrays(self) -> list[Array]:
        return [x for x in self if x is not None]

    def ungrouped(self) -> "Inputs":
        """Gives every head its own copy of q and k."""
        if self.group == 1:
            return self
        q, k = (jnp.repeat(x, self.group, axis=-2) for x in (self.q, self.k))
        return self._replace(q=q, k=k)

    def as_operands(self, dtype: jnp.dtype | None) -> "Inputs":
        """Rounds q, k and v to the type of the matmuls' operands, if one is given."""
        if dtype is None:
            return self
        return self._replace(q=self.q.astype(dtype), k=self.k.astype(dtype), v=self.v.astype(dtype))
