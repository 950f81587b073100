"""KDA in plain JAX. Rows with a stride are differentiable."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from ling_jax.kernels.delta_rule.chunk import advance, factorise
from ling_jax.kernels.delta_rule.reference import recurrence
from ling_jax.kernels.delta_rule.schedule import chunked_schedule
from ling_jax.kernels.rows import Rows, enumerate_tiles

Inputs = tuple[Array, Array, Array, Array, Array]  # q, k, v, g, beta
RAGGED_TILE = 32


def kda_rows(
    inputs: Inputs, pool: Array, rows: Rows, lower_bound: float | None
) -> tuple[Array, Array]:
    """Inputs are [tokens, heads, ...] and `pool` is [slots, heads, key, value]."""
    schedule = chunked_schedule(lower_bound)
    run: Callable[..., tuple[Array, Array]] = recurrence
    if schedule and not rows.is_decode:
        run = partial(_chunked, size=schedule.band, lowest_gate=schedule.lowest_gate)
    if rows.stride is None:
        output, states = _ragged(run, inputs, rows.gather(pool), rows)
    else:
        batch = (x.reshape(rows.count, rows.stride, *x.shape[1:]) for x in inputs)
        output, states = run(*batch, rows.gather(pool), rows.lengths)
        output = output.reshape(inputs[2].shape)
    return output, pool.at[rows.slots].set(states)


def _chunked(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    lengths: Array,
    *,
    size: int,
    lowest_gate: float,
) -> tuple[Array, Array]:
    """Computes what `recurrence` does, in chunks of one band."""
    tokens = q.shape[1]
    real = jnp.broadcast_to((jnp.arange(tokens) < lengths[:, None])[..., None], beta.shape)

    def split(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, -tokens % size), (0, 0), (0, 0)))
        return rearrange(x, "row (chunk t) head d -> chunk row head t d", t=size)

    @jax.vmap
    @jax.vmap
    def one_chunk(state: Array, chunk: list[Array]) -> tuple[Array, Array]:
        return advance(state, factorise(*chunk, band=size, lowest_gate=lowest_gate))

    chunks = [split(x) for x in (q, k, v, g, beta[..., None], real[..., None])]
    state, output = lax.scan(one_chunk, state, chunks)
    output = rearrange(output, "chunk row head t d -> row (chunk t) head d")
    return output[:, :tokens].astype(v.dtype), state


def _ragged(
    run: Callable[..., tuple[Array, Array]], inputs: Inputs, states: Array, rows: Rows
) -> tuple[Array, Array]:
    """Applies `run` to each row's tiles in turn, so that padding costs nothing."""
    v, size = inputs[2], RAGGED_TILE
    tokens = v.shape[0]
    count, tile_row, tile_index = enumerate_tiles(
        -(-rows.lengths // size), tokens // size + rows.count
    )
    padded = [jnp.pad(x.astype(jnp.float32), [(0, size)] + [(0, 0)] * (x.ndim - 1)) for x in inputs]

    def run_tile(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs, states = carry
        row, offset = tile_row[tile], tile_index[tile] * size
        start = rows.starts[row] + offset
        pieces = (lax.dynamic_slice_in_dim(x, start, size)[None] for x in padded)
        output, state = run(*pieces, states[row][None], (rows.lengths[row] - offset)[None])
        # A tile's overhang is overwritten by the next row's tiles.
        outputs = lax.dynamic_update_slice_in_dim(outputs, output[0], start, 0)
        return outputs, states.at[row].set(state[0])

    outputs, states = lax.fori_loop(0, count, run_tile, (jnp.zeros_like(padded[2]), states))
    return outputs[:tokens].astype(v.dtype), states
