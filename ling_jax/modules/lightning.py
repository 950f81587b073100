"""Lightning attention (Qin et al., arXiv:2401.04658), as Ling-2.6 has it.

It is linear attention with a fixed decay for each head, and no delta rule.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange, reduce
from flax import nnx
from jax import Array, lax

from ling_jax.errors import LingError
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.rows import Rows
from ling_jax.modules.base import Module
from ling_jax.modules.basic import Linear, RMSNorm, project_together
from ling_jax.modules.cache import CacheSpec, per_sequence
from ling_jax.modules.parameters import ONES, float32_parameter
from ling_jax.modules.recurrent import RecurrentCache, RecurrentModule, by_head, replay_specs
from ling_jax.modules.rope import Rope
from ling_jax.modules.step import Step
from sharding.layout import Extent

_HALF_SPLIT = Rope()


class GroupRMSNorm(Module):
    """Cuts the heads' joined channels into `groups` runs, and RMS-normalises each by itself."""

    def __init__(self, channels: int, groups: int, *, epsilon: float, rngs: nnx.Rngs) -> None:
        self.group_width = channels // groups
        self.epsilon = epsilon
        self.weight = float32_parameter(("heads", channels), initialiser=ONES, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Normalises this rank's channels of x [tokens, channels]."""
        piece = math.gcd(x.shape[1], self.group_width)  # which lies in one group, on one rank
        pieces = by_head(x.astype(jnp.float32), piece)
        mean_squares = jnp.mean(pieces * pieces, axis=-1)
        if piece < self.group_width:
            ranks = self.partitioning.group("heads")
            count = self.group_width // piece
            everyones = ranks.all_gather(mean_squares, axis=1)
            groups = reduce(everyones, "t (group piece) -> t group", "mean", piece=count)
            mean_squares = ranks.local_shard(jnp.repeat(groups, count, axis=1), axis=1)
        y = pieces * lax.rsqrt(mean_squares + self.epsilon)[..., None]
        return y.reshape(x.shape) * self.weight[...]


class LightningAttention(RecurrentModule):
    """A lightning attention layer, with rotated queries and keys and a gated group norm.

    Args:
        decay_rates: At each token, head h's state is multiplied by exp(-decay_rates[h]).
        norm_groups: The number of groups in the output's norm. One may span several ranks.
        qk_norm: Normalises each head's query and key before rotating them.
    """

    scope = "lightning"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        decay_rates: Sequence[float],
        norm_groups: int = 1,
        qk_norm: bool = True,
        rope: Rope = _HALF_SPLIT,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.decay_rates = tuple(map(float, decay_rates))
        self.rope = rope
        channels = num_heads * head_dim
        if len(self.decay_rates) != num_heads or not all(x >= 0 for x in self.decay_rates):
            raise LingError(
                f"LightningAttention needs a decay rate of 0 or more for each of its {num_heads} "
                f"heads, but was given {self.decay_rates!s:.80}."
            )
        if norm_groups < 1 or channels % norm_groups:
            raise LingError(
                f"LightningAttention was given {norm_groups} norm groups, which must divide its "
                f"{channels} channels."
            )
        to_heads = partial(Linear, hidden_size, channels, axes=("embed", "heads"), rngs=rngs)
        norm = partial(RMSNorm, head_dim, epsilon=epsilon, rngs=rngs)

        self.q_proj = to_heads()
        self.k_proj = to_heads()
        self.v_proj = to_heads()
        self.query_layernorm = norm() if qk_norm else None
        self.key_layernorm = norm() if qk_norm else None
        self.g_proj = to_heads()
        self.g_norm = GroupRMSNorm(channels, norm_groups, epsilon=epsilon, rngs=rngs)
        self.dense = Linear(channels, hidden_size, axes=("heads", "embed"), rngs=rngs)

    def forward(
        self, x: Array, step: Step, cache: RecurrentCache[Array]
    ) -> tuple[Array, RecurrentCache[Array]]:
        q, k, v, gate = project_together(x, self.q_proj, self.k_proj, self.v_proj, self.g_proj)
        q = self._positioned(q, self.query_layernorm, step)
        k = self._positioned(k, self.key_layernorm, step)
        o, cache = self.scan_or_verify((q, k, v), step, cache)
        y = self.g_norm(rearrange(o, "t head d -> t (head d)")) * jax.nn.sigmoid(gate)
        return self.dense(y), cache

    def scan(
        self, projections: Sequence[Array], rows: Rows, cache: RecurrentCache[Array]
    ) -> tuple[Array, RecurrentCache[Array]]:
        q, k, v = (by_head(x, self.head_dim) for x in projections)
        rates = self.partitioning.group("heads").local_shard(jnp.array(self.decay_rates))
        g = jnp.broadcast_to(-rates[:, None], (*v.shape[:2], 1))
        o, states = self.recur(Inputs(q, k, v, g, beta=None), cache.states, rows)
        return o, replace(cache, states=states)

    def cache_spec(self, drafts: int) -> RecurrentCache[CacheSpec]:
        width = None, self.head_dim
        return RecurrentCache(
            per_sequence(("heads", self.num_heads), width, width),
            replay=replay_specs(drafts, [self.num_heads * self.head_dim] * 3),
        )

    def extents(self) -> list[Extent]:
        return [Extent("heads", self.num_heads, "attention heads")]

    def _positioned(self, x: Array, norm: RMSNorm | None, step: Step) -> Array:
        """Normalises and rotates each head of the queries or the keys, [tokens, channels]."""
        heads = by_head(x, self.head_dim)
        heads = norm(heads) if norm else heads
        return self.rope(heads, step.positions, self.backend).reshape(x.shape)
