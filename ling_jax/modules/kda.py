"""The KDA layer: linear attention with a delta rule and a learned decay for each key channel."""

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array, lax

from ling_jax.config import Config
from ling_jax.kernels.convolution import causal_convolution
from ling_jax.kernels.operations import Operations
from ling_jax.kernels.rows import Rows
from ling_jax.modules.basic import Linear, RMSNorm, cache_array, float32_parameter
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
    def __init__(self, channels: int, width: int) -> None:
        self.weight = float32_parameter(("heads", channels), (None, 1), (None, width))

    def __call__(self, x: Array, history: Array, rows: Rows) -> tuple[Array, Array]:
        taps = rearrange(self.weight[...], "channel 1 tap -> tap channel")
        y, history = causal_convolution(x, taps, history, rows)
        return jax.nn.silu(y), history


class KDA(nnx.Module):
    def __init__(self, config: Config, ops: Operations) -> None:
        self.config, self.ops = config, ops
        heads, width = config.num_attention_heads, config.head_dim
        embed, channels = ("embed", config.hidden_size), ("heads", heads * width)
        self.q_proj, self.k_proj, self.v_proj = (Linear(ops, embed, channels) for _ in "qkv")
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            ShortConvolution(heads * width, config.short_conv_kernel_size) for _ in "qkv"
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
        q, q_history = self.q_conv1d(self.q_proj(x), cache.histories[0], step.rows)
        k, k_history = self.k_conv1d(self.k_proj(x), cache.histories[1], step.rows)
        v, v_history = self.v_conv1d(self.v_proj(x), cache.histories[2], step.rows)
        if self.config.no_kda_lora:
            forget, gate = self.f_proj(x), self.g_proj(x)
        else:
            forget, gate = self.f_b_proj(self.f_a_proj(x)), self.g_b_proj(self.g_a_proj(x))
        q, k, v, a, gate = map(self._by_head, (q, k, v, forget + self.dt_bias[...], gate))

        bound = self.config.kda_lower_bound
        g, beta = log_decay(a, self.A_log[...], bound), jax.nn.sigmoid(self.b_proj(x))
        inputs = l2_normalise(q), l2_normalise(k), v, g, beta
        o, states = self.ops.kda(inputs, cache.states, step.rows, bound)

        y = rearrange(self.o_norm(o) * jax.nn.sigmoid(gate), "t head d -> t (head d)")
        return self.o_proj(y), KdaCache(states, (q_history, k_history, v_history))

    def _by_head(self, x: Array) -> Array:
        return rearrange(x, "t (head d) -> t head d", d=self.config.head_dim)

    def cache_shapes(self, size: CacheSize) -> KdaCache:
        heads, width = self.config.num_attention_heads, self.config.head_dim
        slots, reach = ("slots", size.slots), (None, self.config.short_conv_kernel_size - 1)
        states = slots, ("heads", heads), (None, width), (None, width)
        history = cache_array(self.ops, jnp.float32, slots, reach, ("heads", heads * width))
        return KdaCache(cache_array(self.ops, jnp.float32, *states), (history,) * 3)
