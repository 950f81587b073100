"""The MLA layer: softmax attention whose keys and values come from one cached latent a token."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from ling_jax.config import Config
from ling_jax.kernels.operations import Operations
from ling_jax.kernels.weight import storage_dtype
from ling_jax.modules.basic import IndexedMatrix, Linear, RMSNorm, cache_array
from ling_jax.modules.indexer import Indexer
from ling_jax.modules.rope import rotate, score_scale
from ling_jax.modules.step import CacheSize, MlaCache, Step

LATENT_EPSILON = 1e-6  # fixed in the makers' code, whatever `rms_norm_eps` says


class MLA(nnx.Module):
    def __init__(self, config: Config, ops: Operations, layer: int) -> None:
        self.config, self.ops = config, ops
        heads, rank, bias = config.num_attention_heads, config.kv_lora_rank, config.use_qkv_bias
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        embed, queries = ("embed", config.hidden_size), ("heads", heads * (plain + rotary))
        if config.q_lora_rank is None:
            self.q_proj = Linear(ops, embed, queries)
        else:
            self.q_a_proj = Linear(ops, embed, ("latent", config.q_lora_rank), bias)
            self.q_a_layernorm = RMSNorm(("latent", config.q_lora_rank), LATENT_EPSILON)
            self.q_b_proj = Linear(ops, ("latent", config.q_lora_rank), queries)
        self.kv_a_proj_with_mqa = Linear(ops, embed, ("latent", rank + rotary), bias)
        self.kv_a_layernorm = RMSNorm(("latent", rank), LATENT_EPSILON)
        up = ("heads", heads * (plain + value))
        self.kv_b_proj = Linear(ops, ("latent", rank), up, kind=IndexedMatrix)
        if granularity := config.gated_attention_proj_granularity_type:
            gates = heads if granularity == "head_wise" else heads * value
            self.g_proj = Linear(ops, embed, ("heads", gates))
        self.dense = Linear(ops, ("heads", heads * value), embed, bias)
        is_sparse = config.dsa is not None and layer in config.dsa.layers
        self.indexer = Indexer(config, ops) if is_sparse else None

    def __call__(self, x: Array, step: Step, cache: MlaCache) -> tuple[Array, MlaCache]:
        """x and the result are [tokens, embed]."""
        config = self.config
        if config.q_lora_rank is None:
            q_latent, q = x, self.q_proj(x)
        else:
            q_latent = self.q_a_layernorm(self.q_a_proj(x))
            q = self.q_b_proj(q_latent)
        index, cache = self.indexer(x, q_latent, step, cache) if self.indexer else (None, cache)
        q_plain, q_rotary = jnp.split(self._by_head(q), [config.qk_nope_head_dim], axis=-1)
        latent, k_rotary = jnp.split(self.kv_a_proj_with_mqa(x), [config.kv_lora_rank], axis=-1)
        k_rotary = rotate(k_rotary[:, None], step.positions, config)[:, 0]

        o, pages = self.ops.latent_attention(
            q_plain,
            rotate(q_rotary, step.positions, config),
            jnp.concatenate([self.kv_a_layernorm(latent), k_rotary], axis=-1),
            self.kv_b_proj.weight.get_value(),
            cache.pages,
            step.rows,
            step.page_table,
            score_scale(config),
            index,
        )
        if config.gated_attention_proj_granularity_type:
            o = o * jax.nn.sigmoid(self._by_head(self.g_proj(x)))
        return self.dense(rearrange(o, "t head v -> t (head v)")), replace(cache, pages=pages)

    def _by_head(self, x: Array) -> Array:
        heads = self.config.num_attention_heads // self.ops.layout.ways("heads")
        return rearrange(x, "t (head d) -> t head d", head=heads)

    def cache_shapes(self, size: CacheSize) -> MlaCache:
        width = self.config.kv_lora_rank + self.config.qk_rope_head_dim
        axes = (
            ("pages", size.pages),
            (None, size.page_size // self.ops.layout.cp),
            ("latent", width),
        )
        pages = cache_array(self.ops, storage_dtype(self.ops.dtype), *axes)
        return MlaCache(pages, *(self.indexer.cache_shapes(size) if self.indexer else ()))
