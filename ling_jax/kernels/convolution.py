"""KDA's short causal convolution, with its history carried between steps."""

import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.rows import Rows


def causal_convolution(x: Array, taps: Array, pool: Array, rows: Rows) -> tuple[Array, Array]:
    """Convolves each row of x [tokens, channels] with taps [width, channels].

    The last tap meets the current token. `pool` [slots, width - 1, channels] holds the inputs
    that came before, and is returned ending at each row's last real token.
    """
    tokens, reach = x.shape[0], taps.shape[0] - 1
    _, offset, _ = rows.locate(tokens)
    history = rows.gather(pool)

    y = x * taps[reach]
    for lag in range(1, reach + 1):
        earlier = jnp.pad(x, ((lag, 0), (0, 0)))[:tokens]
        y += jnp.where(offset[:, None] >= lag, earlier, 0) * taps[reach - lag]

    # Only a row's first few tokens reach back into the history.
    first = jnp.arange(reach)
    carried = jnp.stack([(history[:, t:] * taps[: reach - t]).sum(1) for t in range(reach)], 1)
    target = jnp.where(first < rows.lengths[:, None], rows.starts[:, None] + first, tokens)
    y = y.at[target].add(carried, mode="drop")
    history = extend_history(history, last_tokens(x, rows, reach), rows.lengths)
    return y, pool.at[rows.slots].set(history)


def last_tokens(x: Array, rows: Rows, reach: int) -> Array:
    """[rows, reach, channels]. Before a shorter row's first token come values of no meaning."""
    places = (rows.starts + rows.lengths)[:, None] - reach + jnp.arange(reach)
    return x[jnp.clip(places, 0, len(x) - 1)]


def extend_history(history: Array, last: Array, lengths: Array) -> Array:
    """Each row's history after `lengths` more tokens, of which these are the `last_tokens`."""
    reach = history.shape[1]
    places = (lengths[:, None] + jnp.arange(reach))[..., None]
    older = jnp.take_along_axis(history, jnp.minimum(places, reach - 1), axis=1)
    return jnp.where(places >= reach, last, older)
