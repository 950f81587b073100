"""Sequence parallelism: each sp rank has a piece of a prefill step's tokens.

Most layers treat tokens apart, and need only the split. In a convolution or a linear attention,
no rank waits for the one before. Each summarises what its piece does to the incoming state, all
exchange those summaries at once, and each works out its own. All end with the same pools.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.convolution import extend_history, last_tokens
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.dense.xla import contract
from ling_jax.kernels.rows import Rows
from sharding.collectives import Group
from sharding.layout import Layout

Kernel = Callable[..., tuple[Array, Array]]  # the operation on one rank


def split_rows(layout: Layout, rows: Rows, tokens: int) -> Rows:
    """Returns this rank's piece of a step. A batch with a stride, such as a decode, stays whole."""
    if layout.sp == 1 or rows.stride is not None:
        return rows
    size = -(-tokens // layout.sp)
    return replace(rows.piece(_ranks(layout).index() * size, size), whole=rows)


def split_tokens(layout: Layout, x: Array, rows: Rows) -> Array:
    """Returns this rank's piece of x [tokens, ...], where `rows` are from `split_rows`."""
    return _ranks(layout).local_shard(x) if rows.whole else x


def join_tokens(layout: Layout, x: Array, rows: Rows, tokens: int) -> Array:
    """Undoes `split_tokens`."""
    return _ranks(layout).all_gather(x)[:tokens] if rows.whole else x


def convolve(
    layout: Layout, kernel: Kernel, x: Array, taps: Array, pool: Array, rows: Rows
) -> tuple[Array, Array]:
    """Runs a causal convolution across the pieces. A summary is each row's last few tokens."""
    if not rows.whole:
        return kernel(x, taps, pool, rows)
    ranks = _ranks(layout)
    lasts = ranks.all_gather(last_tokens(x, rows, pool.shape[1])[None])
    histories = [rows.whole.gather(pool)]
    for rank, last in enumerate(lasts):
        lengths = rows.whole.piece(rank * len(x), len(x)).lengths
        histories.append(extend_history(histories[-1], last, lengths))
    y, _ = kernel(x, taps, jnp.stack(histories)[ranks.index()], _over_scratch(rows))
    return y, pool.at[rows.slots].set(histories[-1])


def recur(
    layout: Layout, kernel: Kernel, inputs: Inputs, pool: Array, rows: Rows
) -> tuple[Array, Array]:
    """Runs a linear attention across the pieces.

    A piece takes a state S to A S + B, and its outputs are O + P S. Value channels are
    independent, so the ordinary kernel finds A and P in `key` more of them, whose values
    are zero and whose state starts as the identity.
    """
    if not rows.whole:
        return kernel(inputs, pool, rows)
    ranks = _ranks(layout)
    v = inputs.v
    key, value = pool.shape[2:]
    states = [rows.whole.gather(pool)]
    begins_here = (rows.positions == rows.whole.positions) & (rows.lengths > 0)
    start = jnp.where(
        begins_here[:, None, None, None],
        jnp.pad(states[0], [(0, 0)] * 3 + [(0, key)]),
        jnp.eye(key, value + key, value),
    )
    padded_v = jnp.pad(v, [(0, 0), (0, 0), (0, key)])
    output, summary = kernel(inputs._replace(v=padded_v), start, _over_scratch(rows))
    for each in ranks.all_gather(summary[None]):
        b, a = jnp.split(each, [value], axis=-1)
        states.append(contract("rhij,rhjv->rhiv", a, states[-1], jnp.float32) + b)

    # Only the row of this piece's first token can have begun in another.
    row, _, real = rows.locate(len(v))
    o, p = jnp.split(output.astype(jnp.float32), [value], axis=-1)
    carried = contract("thk,hkv->thv", p, jnp.stack(states)[ranks.index(), row[0]], jnp.float32)
    has_carried = real & ~begins_here[row]
    output = jnp.where(has_carried[:, None, None], o + carried, o)
    return output, pool.at[rows.slots].set(states[-1])


def _ranks(layout: Layout) -> Group:
    return Group(layout, layout.degree_axes("sp"))


def _over_scratch(rows: Rows) -> Rows:
    """Points the rows at a pool with an entry for each, from which even a new one continues."""
    numbers = jnp.arange(rows.count, dtype=jnp.int32)
    return replace(rows, positions=jnp.ones_like(numbers), slots=numbers, whole=None)
