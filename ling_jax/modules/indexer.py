"""The indexer of DeepSeek Sparse Attention (DeepSeek-V3.2, arXiv:2512.02556).

Each token scores every earlier one cheaply, and attention then reads only the best.
"""

from functools import partial

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from ling_jax.kernels.context_parallel import Context
from ling_jax.kernels.dense.api import project
from ling_jax.kernels.rows import MAX_DECODE_TOKENS
from ling_jax.kernels.sparse.attention import Index
from ling_jax.kernels.sparse.keys import pool_keys
from ling_jax.modules.base import Module
from ling_jax.modules.basic import LayerNorm, Linear
from ling_jax.modules.cache import CacheSpec, per_page, per_sequence
from ling_jax.modules.parameters import UNQUANTISED, fan_in_uniform, float32_parameter, matrix
from ling_jax.modules.step import Step


class Indexer(Module):
    """The part of a sparse `MLA` layer that chooses which latents each token reads.

    All of a token's heads read the same latents, so every tp rank has the whole indexer.

    Args:
        query_size: The width of MLA's query latent, or `hidden_size` where it has none.
        top_k: The most tokens that a query attends to.
        pool: The tokens in a block that shares one key.
    """

    def __init__(
        self,
        hidden_size: int,
        query_size: int,
        *,
        num_heads: int = 32,
        head_dim: int = 128,
        top_k: int = 2048,
        pool: int = 1,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.top_k = top_k
        self.pool = pool
        linear = partial(Linear, usage=UNQUANTISED, rngs=rngs)
        self.wq_b = linear(query_size, num_heads * head_dim, axes=("latent", None))
        self.wk = linear(hidden_size, head_dim, axes=("embed", None))
        self.k_norm = LayerNorm(head_dim, epsilon=epsilon, rngs=rngs)
        self.weights_proj = linear(hidden_size, num_heads, axes=("embed", None))
        if pool > 1:
            key = None, head_dim
            self.index_kpool_compress_gate = matrix(
                key, ("embed", hidden_size), usage=UNQUANTISED, rngs=rngs
            )
            self.index_kpool_compress_ape = float32_parameter(
                (None, pool), key, initialiser=fan_in_uniform(head_dim), rngs=rngs
            )

    def forward(
        self, x: Array, q_latent: Array, step: Step, pages: Array, recent: Array | None
    ) -> tuple[Index, Array | None]:
        """Returns the step's index, whose keys are the updated `pages`, and the updated ring."""
        context = Context(self.partitioning.ranks, step.rows, step.page_table, len(x))
        keys = self.k_norm(self.wk(x))
        if recent is None:
            pages = context.append(pages, keys.astype(self.dtype))
        else:
            gate = self.index_kpool_compress_gate.as_weight()
            gates = project(x, gate, self.dtype, self.backend)
            entries = context.gather_step(jnp.concatenate([keys, gates], axis=-1))
            bias = self.index_kpool_compress_ape[...]
            pooled, places, recent = pool_keys(entries, bias, recent, step.rows.whole or step.rows)
            pages = context.write(pages, pooled.astype(self.dtype), places)
        q = rearrange(self.wq_b(q_latent), "t (head d) -> t head d", head=self.num_heads)
        weights = self.weights_proj(x) * (self.num_heads * self.head_dim) ** -0.5
        return Index(q.astype(self.dtype), weights, pages, self.top_k), recent

    def cache_spec(self) -> tuple[CacheSpec, CacheSpec | None]:
        """Declares the keys and, if they are pooled, a ring of the last tokens' keys and gates.

        The ring outlasts a block by a step's drafts, so rejected ones need no undoing.
        """
        key = None, self.head_dim
        pages = per_page(key, dtype=self.dtype, content="index", tokens_per_entry=self.pool)
        ring = (None, self.pool + MAX_DECODE_TOKENS), (None, 2 * self.head_dim)
        return pages, per_sequence(*ring, content="index") if self.pool > 1 else None
