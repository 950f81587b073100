"""Grouped-query attention (GQA; Ainslie et al., arXiv:2305.13245), over a paged cache."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from ling_jax.errors import LingError
from ling_jax.kernels.context_parallel import Context
from ling_jax.kernels.grouped_attention.api import attend_grouped
from ling_jax.modules.base import StatefulModule
from ling_jax.modules.basic import Linear, RMSNorm, project_together
from ling_jax.modules.cache import CacheSpec, per_page
from ling_jax.modules.rope import Rope
from ling_jax.modules.step import Step
from sharding.layout import Extent

_HALF_SPLIT = Rope()


class GQA(StatefulModule[Array]):
    """A causal attention layer in which each group of query heads shares a key-value head.

    A layout splits the heads as far as its ranks divide them, and replicates them over the rest.
    Each rank caches only the key-value heads that its own queries read.

    Args:
        num_kv_heads: It must divide `num_heads`. By default every head has its own.
        head_dim: By default `hidden_size / num_heads`.
        use_bias: Adds a bias to each of the four projections.
        qk_norm: Normalises each head's query and key before rotating them, as Qwen3 does.
        norm: The class of those two norms.
        output_gate: Multiplies the result by a sigmoid gate for each channel (Qiu et al.,
            arXiv:2505.06708). `q_proj` then gives each head's query, followed by its gate.
    """

    scope = "attention"
    splits_sequences = True

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        use_bias: bool = False,
        qk_norm: bool = False,
        norm: type[RMSNorm] = RMSNorm,
        output_gate: bool = False,
        rope: Rope = _HALF_SPLIT,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_dim = head_dim or hidden_size // num_heads
        self.output_gate = output_gate
        self.rope = rope
        if num_heads % self.num_kv_heads or self.head_dim % 2:
            raise LingError(
                f"GQA was given {num_heads} heads of width {self.head_dim}, and {num_kv_heads} "
                "key-value heads. The width must be even, and those must divide the heads."
            )
        queries = num_heads * self.head_dim
        keys = self.num_kv_heads * self.head_dim
        linear = partial(Linear, use_bias=use_bias, rngs=rngs)
        head_norm = partial(norm, self.head_dim, epsilon=epsilon, rngs=rngs)

        self.q_proj = linear(hidden_size, queries * (1 + output_gate), axes=("embed", "heads"))
        self.k_proj = linear(hidden_size, keys, axes=("embed", "kv_heads"))
        self.v_proj = linear(hidden_size, keys, axes=("embed", "kv_heads"))
        self.o_proj = linear(queries, hidden_size, axes=("heads", "embed"))
        self.q_norm = head_norm() if qk_norm else None
        self.k_norm = head_norm() if qk_norm else None

    def forward(self, x: Array, step: Step, cache: Array) -> tuple[Array, Array]:
        """`cache` is [pages, page size, key-value heads, 2 * head_dim], with each key first."""
        q, k, v = project_together(x, self.q_proj, self.k_proj, self.v_proj)
        gate = None
        if self.output_gate:
            halves = jnp.split(q.reshape(len(x), -1, 2 * self.head_dim), 2, axis=-1)
            q, gate = (half.reshape(len(x), -1) for half in halves)
        q, k, v = map(self._by_head, (q, k, v))
        if self.q_norm and self.k_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        q = self.rope(q, step.rotary_positions, self.backend)
        k = self.rope(k, step.rotary_positions, self.backend)
        entries = self._heads_read_here(jnp.concatenate([k, v], axis=-1))

        ranks = self.partitioning.ranks
        context = Context(ranks, step.rows, step.page_table, len(x), self._ranks_sharing_a_head)
        pages = context.append(cache, entries.astype(self.dtype))
        q = context.gather_queries(q.astype(self.dtype))
        rows = context.rows_over(pages)
        scale = self.head_dim**-0.5
        part, log_sum = attend_grouped(
            q, pages, rows, step.page_table, scale, self.backend, None, ranks.cp
        )
        o = rearrange(context.merge(part, log_sum, self.dtype), "t head d -> t (head d)")
        return self.o_proj(o if gate is None else o * jax.nn.sigmoid(gate)), pages

    def cache_spec(self, drafts: int) -> CacheSpec:
        axis = "kv_heads" if self._extra_splits == 1 else "heads"
        heads = axis, self.num_heads // self._queries_per_cached_head
        return per_page(heads, (None, 2 * self.head_dim), dtype=self.dtype)

    def extents(self) -> list[Extent]:
        return [
            Extent("heads", self.num_heads, "attention heads", may_replicate=True),
            Extent("kv_heads", self.num_kv_heads, "key-value heads", may_replicate=True),
        ]

    def check(self) -> None:
        ranks = self.partitioning.ranks
        most = ranks.sp * self._ranks_sharing_a_head
        if most % ranks.cp:
            raise LingError(
                f"The layout {ranks} cannot be used: cp={ranks.cp} spreads a cache over ranks that "
                f"would hold the same key-value head, and with {ranks.rules.setting('heads')} "
                f"there are {most} of those. Give a cp that divides {most}, or raise sp."
            )

    @property
    def _queries_per_cached_head(self) -> int:
        """A group of queries that straddles ranks has its key-value head cached on each."""
        own_heads = self.num_heads // self.partitioning.group("heads").size
        return math.gcd(self.num_heads // self.num_kv_heads, own_heads)

    @property
    def _extra_splits(self) -> int:
        """How many times further the queries are split than the key-value heads are."""
        return self.partitioning.group("heads").size // self.partitioning.group("kv_heads").size

    @property
    def _ranks_sharing_a_head(self) -> int:
        """The number of consecutive tp ranks whose queries all read one key-value head."""
        ways = self.partitioning.group("heads").size
        is_shared = ways == self.partitioning.ranks.tp and ways % self.num_kv_heads == 0
        return ways // self.num_kv_heads if is_shared else 1

    def _heads_read_here(self, entries: Array) -> Array:
        """Picks the heads to cache from those that this rank projected, [tokens, heads, ...]."""
        if self._extra_splits == 1:
            return entries
        ranks = self.partitioning.group("heads")
        own_heads = self.num_heads // ranks.size
        queries = ranks.index() * own_heads + jnp.arange(
            0, own_heads, self._queries_per_cached_head
        )
        kv_heads = queries // (self.num_heads // self.num_kv_heads)
        return entries[:, kv_heads % entries.shape[1]]

    def _by_head(self, x: Array) -> Array:
        return rearrange(x, "t (head d) -> t head d", d=self.head_dim)
