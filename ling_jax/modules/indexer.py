"""Sparse attention's indexer, by whose scores each token chooses the latents that it will read."""

from dataclasses import replace

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from ling_jax.config import Config
from ling_jax.kernels.operations import Operations
from ling_jax.kernels.rows import MAX_DECODE_TOKENS
from ling_jax.kernels.sparse.attention import Index
from ling_jax.kernels.weight import storage_dtype
from ling_jax.modules.basic import LayerNorm, Linear, cache_array, float32_parameter, matrix
from ling_jax.modules.step import CacheSize, MlaCache, Step


class Indexer(nnx.Module):
    """All of a token's heads read the same latents, so every tp rank has the whole of it."""

    def __init__(self, config: Config, ops: Operations) -> None:
        assert config.dsa
        self.dsa, self.ops = config.dsa, ops
        heads, width, pool = self.dsa.index_n_heads, self.dsa.index_head_dim, self.dsa.index_kpool
        embed, key = ("embed", config.hidden_size), (None, width)
        q_latent = ("latent", config.q_lora_rank or config.hidden_size)
        self.wq_b = Linear(ops, q_latent, (None, heads * width))
        self.wk, self.k_norm = Linear(ops, embed, key), LayerNorm(key, config.rms_norm_eps)
        self.weights_proj = Linear(ops, embed, (None, heads))
        if pool > 1:
            self.index_kpool_compress_gate = matrix(key, embed)
            self.index_kpool_compress_ape = float32_parameter((None, pool), key)

    def __call__(
        self, x: Array, q_latent: Array, step: Step, cache: MlaCache
    ) -> tuple[Index, MlaCache]:
        """`q_latent` is MLA's normalised query latent, or x where it has none."""
        ops, heads, width = self.ops, self.dsa.index_n_heads, self.dsa.index_head_dim
        keys, pages, recent = self.k_norm(self.wk(x)), cache.index_keys, cache.recent
        assert pages is not None
        if recent is None:
            pages = ops.append_keys(keys, pages, step.rows, step.page_table)
        else:
            gates = ops.project(x, self.index_kpool_compress_gate.get_value())
            bias = self.index_kpool_compress_ape[...]
            pages, recent = ops.append_pooled_keys(
                keys, gates, bias, pages, recent, step.rows, step.page_table
            )
        q = rearrange(self.wq_b(q_latent), "t (head d) -> t head d", head=heads).astype(ops.dtype)
        index = Index(q, self.weights_proj(x) * (heads * width) ** -0.5, pages, self.dsa.index_topk)
        return index, replace(cache, index_keys=pages, recent=recent)

    def cache_shapes(self, size: CacheSize) -> tuple[Array, Array | None]:
        """The ring outlasts a block by a step's drafts, so rejected ones need no undoing."""
        ops, width, pool = self.ops, self.dsa.index_head_dim, self.dsa.index_kpool
        pages = (
            ("pages", size.pages),
            (None, size.page_size // ops.layout.cp // pool),
            (None, width),
        )
        ring = ("slots", size.slots), (None, pool + MAX_DECODE_TOKENS), (None, 2 * width)
        recent = cache_array(ops, jnp.float32, *ring) if pool > 1 else None
        return cache_array(ops, storage_dtype(ops.dtype), *pages), recent
