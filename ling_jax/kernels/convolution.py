"""A short causal convolution followed by SiLU, with its history carried between steps."""

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dispatch import Implementations
from ling_jax.kernels.library import call, row_table
from ling_jax.kernels.rows import Rows


def convolve(
    x: Array, taps: Array, pool: Array, rows: Rows, backend: Backend
) -> tuple[Array, Array]:
    """Convolves each row of x [tokens, channels] with taps [width, channels], and applies SiLU.

    The last tap meets the current token. `pool` [slots, width - 1, channels] holds the inputs
    that came before, and is returned ending at each row's last real token.
    """
    return _CONVOLVE.on(backend)(x, taps, pool, rows)


def _convolve_natively(x: Array, taps: Array, pool: Array, rows: Rows) -> tuple[Array, Array]:
    shapes = x.shape, pool.shape
    y, pool = call("Convolve", shapes, x, taps, row_table(rows), pool, in_place={3: 1})
    return y, pool


def _convolve_with_xla(x: Array, taps: Array, pool: Array, rows: Rows) -> tuple[Array, Array]:
    if rows.is_decode:
        return _convolve_short_rows(x, taps, pool, rows)
    tokens = len(x)
    reach = len(taps) - 1
    offset = rows.locate(tokens).offset
    history = rows.gather(pool)

    y = x * taps[reach]
    for lag in range(1, reach + 1):
        earlier = jnp.pad(x, ((lag, 0), (0, 0)))[:tokens]
        y += jnp.where(offset[:, None] >= lag, earlier, 0) * taps[reach - lag]

    # Only a row's first few tokens reach back into the history.
    first = jnp.arange(reach)
    carried = jnp.stack([(history[:, t:] * taps[: reach - t]).sum(1) for t in range(reach)], 1)
    target = jnp.where(first < rows.lengths[:, None], rows.starts[:, None] + first, tokens)
    y = y.at[target].add(carried, mode="drop", unique_indices=True)
    history = extend_history(history, last_tokens(x, rows, reach), rows.lengths)
    return jax.nn.silu(y), pool.at[rows.slots].set(history, unique_indices=True)


def _convolve_short_rows(x: Array, taps: Array, pool: Array, rows: Rows) -> tuple[Array, Array]:
    """Puts each row's few tokens behind its history, so that nothing is found by an index."""
    reach = len(taps) - 1
    stride = len(x) // rows.count
    window = jnp.concatenate([rows.gather(pool), x.reshape(rows.count, stride, -1)], axis=1)
    y = window[:, reach:] * taps[reach]
    for lag in range(1, reach + 1):
        y += window[:, reach - lag : -lag] * taps[reach - lag]
    history = window[:, :reach]
    for length in range(1, stride + 1):
        has_length = rows.lengths[:, None, None] == length
        history = jnp.where(has_length, window[:, length : length + reach], history)
    y = jax.nn.silu(y)
    if stride > 1:  # fused with its users, each token would have to look up its own window
        y = jax.lax.optimization_barrier(y)
    return y.reshape(x.shape), pool.at[rows.slots].set(history, unique_indices=True)


def last_tokens(x: Array, rows: Rows, reach: int) -> Array:
    """Returns each row's end, [rows, reach, channels]. A shorter row is padded with any values."""
    places = (rows.starts + rows.lengths)[:, None] - reach + jnp.arange(reach)
    return x[jnp.clip(places, 0, len(x) - 1)]


def extend_history(history: Array, last: Array, lengths: Array) -> Array:
    """Returns each row's history after `lengths` more tokens, given their `last_tokens`."""
    reach = history.shape[1]
    places = (lengths[:, None] + jnp.arange(reach))[..., None]
    older = jnp.take_along_axis(history, jnp.minimum(places, reach - 1), axis=1)
    return jnp.where(places >= reach, last, older)


_CONVOLVE = Implementations(xla=_convolve_with_xla, cpu=_convolve_natively, pallas=None)
