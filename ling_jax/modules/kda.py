"""The KDA layer: linear attention with a delta rule and a learned decay for each key channel."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array, lax

from ling_jax.config import Config
from ling_jax.kernels.operations import Operations
from ling_jax.kernels.rows import Rows
from ling_jax.modules.basic import Linear, RMSNorm, cache_array, float32_parameter, project_together
from ling_jax.modules.step import CacheSize, KdaCache, Step


def l2_normalise(x: Array) -> Array:
    """The epsilon is fixed, and is added to the sum of squares, not to their mean."""
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def log_decay(a: Array, a_log: Array, lower_bound: float | None) -> Array:
    """The gate, from its pre-activation [tokens, heads, key] and `A_log` [heads]."""
    rate = jnp.exp(a_log)[:, None]
    if lower_bound is None:
        return -rate * jax.nn.softplus(a)
    return lower_bound * jax.nn.sigmoid(rate * a)


class ShortConvolution(nnx.Module):
    def __init__(self, ops: Operations, channels: int, width: int) -> None:
        self.ops = ops
        self.weight = float32_parameter(("heads", channels), (None, 1), (None, width))

    def __call__(self, x: Array, history: Array, rows: Rows) -> tuple[Array, Array]:
        taps = rearrange(self.weight[...], "channel 1 tap -> tap channel")
        return self.ops.convolve(x, taps, history, rows)


class KDA(nnx.Module):
    def __init__(self, config: Config, ops: Operations) -> None:
        self.config, self.ops = config, ops
        heads, width = config.num_attention_heads, config.head_dim
        embed, channels = ("embed", config.hidden_size), ("heads", heads * width)
        self.q_proj, self.k_proj, self.v_proj = (Linear(ops, embed, channels) for _ in "qkv")
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            ShortConvolution(ops, heads * width, config.short_conv_kernel_size) for _ in "qkv"
        )
        if config.no_kda_lora:
            self.f_proj, self.g_proj = (Linear(ops, embed, channels) for _ in "fg")
        else:
            self.f_a_proj, self.g_a_proj = (Linear(ops, embed, ("latent", width)) for _ in "fg")
            self.f_b_proj, self.g_b_proj = (Linear(ops, ("latent", width), channels) for _ in "fg")
        self.b_proj = Linear(ops, embed, ("heads", heads))
        self.A_log = float32_parameter(("heads", heads))
        self.dt_bias = float32_parameter(channels)
        self.o_norm = RMSNorm((None, width), config.rms_norm_eps)
        self.o_proj = Linear(ops, channels, embed)

    def __call__(self, x: Array, step: Step, cache: KdaCache) -> tuple[Array, KdaCache]:
        """x and the result are [tokens, embed]."""
        is_direct = self.config.no_kda_lora
        gates = (self.f_proj, self.g_proj) if is_direct else (self.f_a_proj, self.g_a_proj)
        q, k, v, forget, gate = project_together(x, self.q_proj, self.k_proj, self.v_proj, *gates)
        if not is_direct:
            forget, gate = self.f_b_proj(forget), self.g_b_proj(gate)
        projections = q, k, v, forget, self.b_proj(x)
        mix = self._try if step.is_tentative else self._mix
        o, cache = mix(projections, step.rows, cache)
        y = self.o_norm(o) * jax.nn.sigmoid(self._by_head(gate))
        return self.o_proj(rearrange(y, "t head d -> t (head d)")), cache

    def commit(self, rows: Rows, cache: KdaCache) -> KdaCache:
        """Advances the cache over the first `rows.lengths` tokens of the last tentative step."""
        kept = tuple(rearrange(x[rows.slots], "row t c -> (row t) c") for x in cache.journal)
        return self._mix(kept, rows, cache)[1]

    def _mix(
        self, projections: tuple[Array, ...], rows: Rows, cache: KdaCache
    ) -> tuple[Array, KdaCache]:
        """All that is recurrent: the convolutions and the delta rule."""
        q, k, v, forget, b = projections
        q, q_history = self.q_conv1d(q, cache.histories[0], rows)
        k, k_history = self.k_conv1d(k, cache.histories[1], rows)
        v, v_history = self.v_conv1d(v, cache.histories[2], rows)
        q, k, v, a = map(self._by_head, (q, k, v, forget + self.dt_bias[...]))

        bound = self.config.kda_lower_bound
        g, beta = log_decay(a, self.A_log[...], bound), jax.nn.sigmoid(b)
        inputs = l2_normalise(q), l2_normalise(k), v, g, beta
        o, states = self.ops.kda(inputs, cache.states, rows, bound)
        return o, replace(cache, states=states, histories=(q_history, k_history, v_history))

    def _try(
        self, projections: tuple[Array, ...], rows: Rows, cache: KdaCache
    ) -> tuple[Array, KdaCache]:
        """Mixes on a scratch copy of the rows' states, and writes down what `commit` will need.

        A state cannot be cut back, and a token's projections are far smaller than a state is.
        """
        scratch = jax.tree.map(lambda pool: pool[rows.slots], replace(cache, journal=()))
        own = replace(rows, slots=jnp.arange(rows.count, dtype=jnp.int32))
        journal = tuple(
            pool.at[rows.slots].set(rearrange(x, "(row t) c -> row t c", row=rows.count))
            for pool, x in zip(cache.journal, projections, strict=True)
        )
        return self._mix(projections, own, scratch)[0], replace(cache, journal=journal)

    def _by_head(self, x: Array) -> Array:
        return rearrange(x, "t (head d) -> t head d", d=self.config.head_dim)

    def cache_shapes(self, size: CacheSize) -> KdaCache:
        heads, width = self.config.num_attention_heads, self.config.head_dim
        slots, reach = ("slots", size.slots), (None, self.config.short_conv_kernel_size - 1)
        states = slots, ("heads", heads), (None, width), (None, width)
        history = cache_array(self.ops, jnp.float32, slots, reach, ("heads", heads * width))
        journal = tuple(
            cache_array(self.ops, jnp.float32, slots, (None, 1 + size.drafts), ("heads", channels))
            for channels in ([heads * width] * 4 + [heads] if size.drafts else [])
        )
        return KdaCache(cache_array(self.ops, jnp.float32, *states), (history,) * 3, journal)
