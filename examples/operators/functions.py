"""Operators as plain maths. The requests beside this file give them Ling-3.0-flash's shapes."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def softmax(x: Array) -> Array:
    return jax.nn.softmax(x, axis=-1)


def layer_norm_softmax(x: Array, scale: Array, shift: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    normal = centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return jax.nn.softmax(normal * scale + shift, axis=-1)


def gated_rms_norm(x: Array, gate: Array, scale: Array) -> Array:
    """Normalises each head of x [tokens, heads * width]."""
    heads = x.reshape(len(x), -1, len(scale)).astype(jnp.float32)
    normal = heads * lax.rsqrt((heads * heads).mean(-1, keepdims=True) + 1e-6) * scale
    return (normal.reshape(x.shape) * jax.nn.sigmoid(gate)).astype(x.dtype)


def swiglu(x: Array, limit: float = 7.0) -> Array:
    gate, up = jnp.split(x, 2, axis=-1)
    return jnp.minimum(jax.nn.silu(gate), limit) * jnp.clip(up, -limit, limit)


def matmul(x: Array, weight: Array) -> Array:
    """The weight is [out, in], as checkpoints store it."""
    return jnp.matmul(x, weight.T, preferred_element_type=jnp.float32)


def matmul_bias_gelu(x: Array, weight: Array, bias: Array) -> Array:
    return jax.nn.gelu(matmul(x, weight) + bias).astype(x.dtype)


def causal_convolution(x: Array, taps: Array) -> Array:
    """x is [tokens, channels], and the last of taps [width, channels] meets the current token."""
    padded = jnp.pad(x, ((len(taps) - 1, 0), (0, 0)))
    y = sum(padded[lag : lag + len(x)] * taps[lag] for lag in range(len(taps)))
    return jax.nn.silu(y).astype(x.dtype)


def attention(q: Array, k: Array, v: Array) -> Array:
    scores = jnp.einsum("qd,kd->qk", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype)
    return jnp.matmul(weights, v, preferred_element_type=jnp.float32)


def recurrent_kda(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """The inputs are [batch, time, heads, ...], and the state [batch, heads, key, value]."""

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta = (x.astype(jnp.float32) for x in token)
        state = state * jnp.exp(g)[..., None]
        written = beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, state))
        state = state + k[..., None] * written[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) * q.shape[-1] ** -0.5

    state, o = lax.scan(step, state, tuple(x.swapaxes(0, 1) for x in (q, k, v, g, beta)))
    return o.swapaxes(0, 1).astype(v.dtype), state
