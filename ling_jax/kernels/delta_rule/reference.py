"""The token recurrence that defines each linear attention."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ling_jax.kernels.delta_rule.inputs import Inputs


def token_step(
    state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array | None
) -> tuple[Array, Array]:
    """Advances one head by one token.

    `state` is [key, value]. `g` is the log decay, of each key channel or of them all.
    """
    state = state * jnp.exp(g)[:, None]
    if beta is None:
        state = state + jnp.outer(k, v)
    else:
        recalled = (k[:, None] * state).sum(0)
        state = state + beta * jnp.outer(k, v - recalled)
    return state, (q[:, None] * state).sum(0) * q.shape[0] ** -0.5


def recurrence(
    q: Array, k: Array, v: Array, g: Array, beta: Array | None, state: Array, lengths: Array
) -> tuple[Array, Array]:
    """Runs inputs [batch, time, heads, ...] a token at a time. It is exact for any gate."""

    def one_row(state: Array, length: Array, *inputs: Array) -> tuple[Array, Array]:
        def one_token(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
            real, *values = token
            updated, output = jax.vmap(token_step)(state, *values)
            return jnp.where(real, updated, state), jnp.where(real, output, 0)

        return lax.scan(one_token, state, (jnp.arange(q.shape[1]) < length, *inputs))

    inputs = jax.tree.map(lambda x: x.astype(jnp.float32), Inputs(q, k, v, g, beta).ungrouped())
    state, output = jax.vmap(one_row)(state, lengths, *inputs)
    return output.astype(v.dtype), state
