"""KDA's two recurrences, where the sp ranks each have a piece of a step's tokens.

No rank waits for the work of the one before. Each sums up what its piece does to whatever comes
in, all exchange those summaries at once, and each works out what does come in. All end with the
same pools.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.convolution import extend_history, last_tokens
from ling_jax.kernels.delta_rule.xla import Inputs
from ling_jax.kernels.dense.xla import contract
from ling_jax.kernels.rows import Rows
from sharding.collectives import Group

Kernel = Callable[..., tuple[Array, Array]]  # the operation on one rank


def convolve(
    ranks: Group, kernel: Kernel, x: Array, taps: Array, pool: Array, rows: Rows
) -> tuple[Array, Array]:
    """A piece's summary is each row's last few tokens."""
    assert rows.whole
    lasts = ranks.all_gather(last_tokens(x, rows, pool.shape[1])[None])
    histories = [rows.whole.gather(pool)]
    for rank, last in enumerate(lasts):
        lengths = rows.whole.piece(rank * len(x), len(x)).lengths
        histories.append(extend_history(histories[-1], last, lengths))
    y, _ = kernel(x, taps, jnp.stack(histories)[ranks.index()], _over_scratch(rows))
    return y, pool.at[rows.slots].set(histories[-1])


def kda(
    ranks: Group, kernel: Kernel, inputs: Inputs, pool: Array, rows: Rows
) -> tuple[Array, Array]:
    """A piece takes a state S to A S + B, and its outputs are O + P S.

    Value channels are independent. So the ordinary kernel finds A and P in `key` more of them,
    whose values are zero and whose state starts as the identity.
    """
    assert rows.whole
    (q, k, v, g, beta), (_, _, key, value) = inputs, pool.shape
    states = [rows.whole.gather(pool)]
    begins_here = (rows.positions == rows.whole.positions) & (rows.lengths > 0)
    start = jnp.where(
        begins_here[:, None, None, None],
        jnp.pad(states[0], [(0, 0)] * 3 + [(0, key)]),
        jnp.eye(key, value + key, value),
    )
    widened = jnp.pad(v, [(0, 0), (0, 0), (0, key)])
    output, summary = kernel((q, k, widened, g, beta), start, _over_scratch(rows))
    for each in ranks.all_gather(summary[None]):
        b, a = jnp.split(each, [value], axis=-1)
        states.append(contract("rhij,rhjv->rhiv", a, states[-1], jnp.float32) + b)

    # Only the row of this piece's first token can have begun in another.
    (row, _, real), (o, p) = rows.locate(len(v)), jnp.split(output, [value], axis=-1)
    carried = contract("thk,hkv->thv", p, jnp.stack(states)[ranks.index(), row[0]], jnp.float32)
    has_carried = real & ~begins_here[row]
    return jnp.where(has_carried[:, None, None], o + carried, o), pool.at[rows.slots].set(
        states[-1]
    )


def _over_scratch(rows: Rows) -> Rows:
    """For a pool with an entry for each row, from which even a new sequence goes on."""
    numbers = jnp.arange(rows.count, dtype=jnp.int32)
    return replace(rows, positions=jnp.ones_like(numbers), slots=numbers, whole=None)
