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

    last = rows.lengths[:, None] - reach + first  # negative offsets are in the old history
    recent = x[jnp.clip(rows.starts[:, None] + last, 0, tokens - 1)]
    older = jnp.take_along_axis(history, jnp.minimum(last + reach, reach - 1)[..., None], axis=1)
    return y, pool.at[rows.slots].set(jnp.where(last[..., None] >= 0, recent, older))
