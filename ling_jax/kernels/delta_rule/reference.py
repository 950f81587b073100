"""The token recurrence that defines KDA."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def kda_step(
    state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array
) -> tuple[Array, Array]:
    """Applies the delta rule for one token of one head.

    `state` is [key, value]; `g` is the log decay per key channel.
    """
    state = state * jnp.exp(g)[:, None]
    recalled = (k[:, None] * state).sum(0)
    state = state + beta * jnp.outer(k, v - recalled)
    return state, (q[:, None] * state).sum(0) * q.shape[0] ** -0.5


def recurrence(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, lengths: Array
) -> tuple[Array, Array]:
    """Runs inputs [batch, time, heads, ...] a token at a time. It is exact for any gate."""

    def one_row(state: Array, length: Array, *inputs: Array) -> tuple[Array, Array]:
        def one_token(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
            real, *values = token
            updated, output = jax.vmap(kda_step)(state, *values)
            return jnp.where(real, updated, state), jnp.where(real, output, 0)

        return lax.scan(one_token, state, (jnp.arange(q.shape[1]) < length, *inputs))

    inputs = (x.astype(jnp.float32) for x in (q, k, v, g, beta))
    state, output = jax.vmap(one_row)(state, lengths, *inputs)
    return output.astype(v.dtype), state
