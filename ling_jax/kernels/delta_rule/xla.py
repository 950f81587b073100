"""Linear attention in plain JAX. Rows with a stride are differentiable."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from ling_jax.kernels.delta_rule.chunk import advance, factorise
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.delta_rule.reference import recurrence
from ling_jax.kernels.delta_rule.schedule import ANY_GATE, KdaSchedule, chunked_schedule
from ling_jax.kernels.rows import Rows, enumerate_tiles

RAGGED_TILE = 32
SMALL_CHUNK = 16


def recur(
    inputs: Inputs, pool: Array, rows: Rows, lower_bound: float | None
) -> tuple[Array, Array]:
    """Inputs are [tokens, heads, ...] and `pool` is [slots, heads, key, value]."""
    inputs = inputs.ungrouped()
    run: Callable[..., tuple[Array, Array]] = recurrence
    if not rows.is_decode:
        run = partial(_chunked, schedule=chunked_schedule(lower_bound) or ANY_GATE)
    if rows.stride is None:
        output, states = _ragged(run, inputs, rows.gather(pool), rows)
    else:
        batch = jax.tree.map(lambda x: x.reshape(rows.count, rows.stride, *x.shape[1:]), inputs)
        output, states = run(*batch, rows.gather(pool), rows.lengths)
        output = output.reshape(inputs.v.shape)
    return output, pool.at[rows.slots].set(states)


def _chunked(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array | None,
    state: Array,
    lengths: Array,
    *,
    schedule: KdaSchedule,
) -> tuple[Array, Array]:
    """Computes what `recurrence` does, in chunks of one band, or small ones if it has none."""
    size = schedule.band if schedule.band > 1 else SMALL_CHUNK
    tokens = q.shape[1]
    real = jnp.broadcast_to((jnp.arange(tokens) < lengths[:, None])[..., None], v.shape[:3])

    def split(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, -tokens % size), (0, 0), (0, 0)))
        return rearrange(x, "row (chunk t) head d -> chunk row head t d", t=size)

    @jax.vmap
    @jax.vmap
    def one_chunk(state: Array, chunk: list[Array]) -> tuple[Array, Array]:
        factors = factorise(*chunk, band=schedule.band, lowest_gate=schedule.lowest_gate)
        return advance(state, factors)

    beta = None if beta is None else beta[..., None]
    chunks = jax.tree.map(split, [q, k, v, g, beta, real[..., None]])
    state, output = lax.scan(one_chunk, state, chunks)
    output = rearrange(output, "chunk row head t d -> row (chunk t) head d")
    return output[:, :tokens].astype(v.dtype), state


def _ragged(
    run: Callable[..., tuple[Array, Array]], inputs: Inputs, states: Array, rows: Rows
) -> tuple[Array, Array]:
    """Applies `run` to each row's tiles in turn, so that padding costs nothing."""
    v, size = inputs.v, RAGGED_TILE
    tokens = v.shape[0]
    count, tile_row, tile_index = enumerate_tiles(
        -(-rows.lengths // size), tokens // size + rows.count
    )
    padded = jax.tree.map(
        lambda x: jnp.pad(x.astype(jnp.float32), [(0, size)] + [(0, 0)] * (x.ndim - 1)), inputs
    )

    def run_tile(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs, states = carry
        row, offset = tile_row[tile], tile_index[tile] * size
        start = rows.starts[row] + offset
        pieces = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size)[None], padded)
        output, state = run(*pieces, states[row][None], (rows.lengths[row] - offset)[None])
        # A tile's overhang is overwritten by the next row's tiles.
        outputs = lax.dynamic_update_slice_in_dim(outputs, output[0], start, 0)
        return outputs, states.at[row].set(state[0])

    outputs, states = lax.fori_loop(0, count, run_tile, (jnp.zeros_like(padded.v), states))
    return outputs[:tokens].astype(v.dtype), states
