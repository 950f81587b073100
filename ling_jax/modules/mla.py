"""Multi-head latent attention (MLA; DeepSeek-V2, arXiv:2405.04434).

Every head's keys and values come from one cached latent for each token. Their up-projection is
absorbed into the query and the output, so no key or value is ever formed.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Literal

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.context_parallel import Context
from ling_jax.kernels.dense.api import project_heads
from ling_jax.kernels.sparse.attention import Index, attend_sparsely
from ling_jax.modules.base import StatefulModule
from ling_jax.modules.basic import Linear, RMSNorm, project_together
from ling_jax.modules.cache import CacheSpec, Leaf, per_page
from ling_jax.modules.indexer import Indexer
from ling_jax.modules.parameters import SLICED
from ling_jax.modules.rope import Rope, Yarn
from ling_jax.modules.step import Step
from sharding.layout import Extent

LATENT_EPSILON = 1e-6  # fixed in the makers' code, whatever `rms_norm_eps` says
Gate = Literal["head_wise", "element_wise"]
_INTERLEAVED = Rope(interleaved=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MlaCache(Generic[Leaf]):
    """What MLA keeps.

    Attributes:
        pages: Each token's latent and rotated key, [pages, page size, latent + rotary].
        index_keys: The indexer's keys in a sparse layer, [pages, page size / pool, width].
        recent: If those are pooled, the last few tokens' keys and gates, [slots, ring, 2 width].
    """

    pages: Leaf
    index_keys: Leaf | None = None
    recent: Leaf | None = None


class MLA(StatefulModule[MlaCache[Array]]):
    """A multi-head latent attention layer.

    Args:
        kv_lora_rank: The width of the cached latent.
        qk_nope_head_dim, qk_rope_head_dim: A head's query channels without and with rotation.
        q_lora_rank: The width of a bottleneck for the queries, if there is one.
        gate: A sigmoid gate on the output, for each head or for each channel.
        use_bias: Adds biases to the down-projections and the output projection.
        rope: None rotates nothing. The rotary channels still count in the scores.
        indexer: Makes the attention sparse.
    """

    scope = "mla"
    splits_sequences = True

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        kv_lora_rank: int = 512,
        qk_nope_head_dim: int = 128,
        qk_rope_head_dim: int = 64,
        v_head_dim: int = 128,
        q_lora_rank: int | None = None,
        gate: Gate | None = None,
        use_bias: bool = False,
        rope: Rope | None = _INTERLEAVED,
        indexer: Indexer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.kv_lora_rank = kv_lora_rank
        self.qk_nope_head_dim = qk_nope_head_dim
        self.qk_rope_head_dim = qk_rope_head_dim
        self.v_head_dim = v_head_dim
        self.q_lora_rank = q_lora_rank
        self.rope = rope
        self.indexer = indexer
        queries = num_heads * (qk_nope_head_dim + qk_rope_head_dim)
        values = num_heads * v_head_dim
        down = partial(Linear, hidden_size, axes=("embed", "latent"), use_bias=use_bias, rngs=rngs)
        up = partial(Linear, axes=("latent", "heads"), rngs=rngs)
        to_heads = partial(Linear, hidden_size, axes=("embed", "heads"), rngs=rngs)

        if q_lora_rank is None:
            self.q_proj = to_heads(queries)
        else:
            self.q_a_proj = down(q_lora_rank)
            self.q_a_layernorm = RMSNorm(q_lora_rank, epsilon=LATENT_EPSILON, rngs=rngs)
            self.q_b_proj = up(q_lora_rank, queries)
        self.kv_a_proj_with_mqa = down(kv_lora_rank + qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(kv_lora_rank, epsilon=LATENT_EPSILON, rngs=rngs)
        self.kv_b_proj = up(kv_lora_rank, num_heads * qk_nope_head_dim + values, usage=SLICED)
        self.g_proj = to_heads(num_heads if gate == "head_wise" else values) if gate else None
        self.dense = Linear(
            values, hidden_size, axes=("heads", "embed"), use_bias=use_bias, rngs=rngs
        )

    @property
    def scale(self) -> float:
        """The factor on the attention scores."""
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        scaling = self.rope.scaling if self.rope else None
        return scale * scaling.score_factor if isinstance(scaling, Yarn) else scale

    def forward(
        self, x: Array, step: Step, cache: MlaCache[Array]
    ) -> tuple[Array, MlaCache[Array]]:
        to_query = self.q_proj if self.q_lora_rank is None else self.q_a_proj
        gating = [self.g_proj] if self.g_proj else []
        q, kv, *gates = project_together(x, to_query, self.kv_a_proj_with_mqa, *gating)
        q_latent = x
        if self.q_lora_rank is not None:
            q_latent = self.q_a_layernorm(q)
            q = self.q_b_proj(q_latent)
        index = None
        if self.indexer and cache.index_keys is not None:
            index, recent = self.indexer.forward(x, q_latent, step, cache.index_keys, cache.recent)
            cache = replace(cache, index_keys=index.keys, recent=recent)

        q_nope, q_rope = jnp.split(self._by_head(q), [self.qk_nope_head_dim], axis=-1)
        latent, k_rope = jnp.split(kv, [self.kv_lora_rank], axis=-1)
        if self.rope:
            k_rope = self.rope(k_rope[:, None], step.rotary_positions, self.backend)[:, 0]
            q_rope = self.rope(q_rope, step.rotary_positions, self.backend)
        entries = jnp.concatenate([self.kv_a_layernorm(latent), k_rope], axis=-1)

        # A head's rows of the up-projection give its key, and then its value.
        up_projection = self.kv_b_proj.weight.as_weight()
        absorb = partial(
            project_heads, weight=up_projection, dtype=self.dtype, backend=self.backend
        )
        key_rows = range(self.qk_nope_head_dim)
        value_rows = range(key_rows.stop, key_rows.stop + self.v_head_dim)
        q = jnp.concatenate([absorb(q_nope, rows=key_rows, sums_rows=True), q_rope], axis=-1)

        context = Context(self.partitioning.ranks, step.rows, step.page_table, len(x))
        pages = context.append(cache.pages, entries.astype(self.dtype))
        mixed = self._attend(q.astype(self.dtype), pages, context, index)
        o = absorb(mixed, rows=value_rows, sums_rows=False)
        if gates:
            o = o * jax.nn.sigmoid(self._by_head(gates[0]))
        return self.dense(rearrange(o, "t head v -> t (head v)")), replace(cache, pages=pages)

    def cache_spec(self, drafts: int) -> MlaCache[CacheSpec]:
        pages = per_page((None, self.kv_lora_rank + self.qk_rope_head_dim), dtype=self.dtype)
        return MlaCache(pages, *self.indexer.cache_spec()) if self.indexer else MlaCache(pages)

    def extents(self) -> list[Extent]:
        return [Extent("heads", self.num_heads, "attention heads")]

    def _attend(self, q: Array, pages: Array, context: Context, index: Index | None) -> Array:
        """Returns each head's weighted sum of latents, [tokens, heads, kv_lora_rank]."""
        q = context.gather_queries(q)
        constants = self.kv_lora_rank, self.scale, self.backend
        if index:
            part, log_sum = attend_sparsely(q, pages, index, context, *constants)
        else:
            rows = context.rows_over(pages)
            ways = context.layout.cp
            part, log_sum = attend(q, pages, rows, context.page_table, *constants, None, ways)
        return context.merge(part, log_sum, self.dtype)

    def _by_head(self, x: Array) -> Array:
        heads = self.num_heads // self.partitioning.group("heads").size
        return rearrange(x, "t (head d) -> t head d", head=heads)
