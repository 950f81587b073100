"""Dispatches tokens to the ranks that hold their experts, and combines the results.

Buffers are sized for the worst routing, so no token is ever dropped.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sharding.collectives import Group
from sharding.layout import Layout

# Each tp rank routes up to so many tokens itself. Sharing them out would cost a collective.
MAX_ROUTED_BY_ALL = 256

# From `routed_by` and `is_real`, to each token's distinct experts and their weights,
# both [tokens, k]. An id equal to the number of experts chooses none.
Router = Callable[[Array, Array], tuple[Array, Array]]
_Rows = tuple[Array, Array]  # rows of floats, and the ids of the experts for each
_Send = Callable[[Array], Array]  # a collective

# Ids ride behind rows of up to this size. Joining longer ones costs more than another collective.
MAX_JOINED_BYTES = 2**24


class Tokens(NamedTuple):
    """What the experts read of some tokens, what the router reads, and which are not padding."""

    x: Array
    routed_by: Array
    is_real: Array

    def route(self, router: Router, sharers: Group) -> tuple[Array, Array]:
        """Routes this rank's share of the tokens."""
        return router(sharers.local_shard(self.routed_by), sharers.local_shard(self.is_real))


@dataclass(frozen=True)
class LocalExperts:
    """A rank's own experts. `mix` takes tokens, choices among these and weights to their sums."""

    count: int
    mix: Callable[[Array, Array, Array], Array]


def expert_ranks(layout: Layout, *degrees: str) -> Group:
    """Returns the ranks that hold different experts, or only those along some degrees."""
    along = layout.degree_axes(*(degrees or ("dp", "sp", "tp")))
    return Group(layout, tuple(axis for axis in layout.mesh_axes("experts") if axis in along))


def mix_across_ranks(
    layout: Layout, tokens: Tokens, route: Router, experts: LocalExperts, wire: DTypeLike
) -> Array:
    """Returns this rank's partial sum of the experts' weighted outputs for x [tokens, embed].

    The tp ranks all hold the same x, and those that split the experts' matrices have the other
    terms of the sum. Activations travel in the type `wire`.
    """
    x = tokens.x
    ranks = expert_ranks(layout)
    if ranks.size == 1:
        return experts.mix(x, *tokens.route(route, ranks))
    sharers = expert_ranks(layout, "tp")
    if layout.exchange == "all_gather":
        return _by_all_gather(layout, tokens, route, experts, wire)
    own = sharers.local_shard(x)
    chosen, weights = tokens.route(route, sharers)
    mixed = _by_all_to_all(ranks, own.astype(wire), chosen, weights, experts)
    term = jnp.zeros((sharers.size, *mixed.shape), mixed.dtype).at[sharers.index()].set(mixed)
    return term.reshape(-1, x.shape[1])[: len(x)]


def _by_all_gather(
    layout: Layout, tokens: Tokens, route: Router, experts: LocalExperts, wire: DTypeLike
) -> Array:
    """Every rank sees every token, and takes the choices that fall on its own experts."""
    x = tokens.x
    ranks = expert_ranks(layout)
    replicas = expert_ranks(layout, "dp", "sp")
    is_shared_out = len(x) > MAX_ROUTED_BY_ALL
    sharers = expert_ranks(layout, "tp") if is_shared_out else Group(layout, ())
    chosen, weights = tokens.route(route, sharers)
    if (routers := ranks if is_shared_out else replicas).size > 1:
        weights, chosen = (
            part.reshape(replicas.size, -1, part.shape[1])[:, : len(x)].reshape(-1, part.shape[1])
            for part in _send_with_ids(routers.all_gather, weights, chosen)
        )
    local = chosen - ranks.index() * experts.count
    local = jnp.where((local >= 0) & (local < experts.count), local, experts.count)
    gathered = replicas.all_gather(x.astype(wire))  # tp ranks hold the same ones already
    mixed = experts.mix(gathered, local, weights)
    if replicas.size == 1:
        return mixed
    return replicas.reduce_scatter(mixed.astype(wire)).astype(mixed.dtype)


def _by_all_to_all(
    ranks: Group, x: Array, chosen: Array, weights: Array, experts: LocalExperts
) -> Array:
    """Each (token, choice) goes to its expert's rank alone, and comes back."""
    tokens, k = chosen.shape
    capacity = tokens * min(k, experts.count)  # if every token chooses all that it can of one rank
    owner, local = jnp.divmod(chosen.reshape(-1), experts.count)
    is_owner = owner[:, None] == jnp.arange(ranks.size)
    place = owner * capacity + jnp.where(is_owner, jnp.cumsum(is_owner, axis=0) - 1, 0).sum(1)
    empty = jnp.zeros(ranks.size * capacity, chosen.dtype)
    sources = empty.at[place].set(jnp.arange(chosen.size) // k, mode="drop")
    ids = (empty + experts.count).at[place].set(local, mode="drop")

    send = partial(_padded_all_to_all, ranks, Fraction(chosen.size, ranks.size * capacity))
    rows = x[sources]
    if rows.size * rows.dtype.itemsize <= MAX_JOINED_BYTES:
        arrived, arrived_ids = _send_with_ids(send, rows, ids[:, None])
    else:
        arrived, arrived_ids = send(rows), send(ids[:, None])
    ones = jnp.ones((len(arrived), 1), weights.dtype)
    results = send(experts.mix(arrived, arrived_ids, ones).astype(x.dtype))
    returned = results.at[place.reshape(tokens, k)].get(mode="fill", fill_value=0)
    return (returned * weights[..., None]).sum(1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _send_with_ids(send: _Send, x: Array, ids: Array) -> _Rows:
    """Sends rows with their experts' ids behind them, to save a collective.

    They travel as integers, whose values the timing model follows from rank to rank.
    """
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    rows = send(jnp.concatenate([bits, ids.astype(bits.dtype)], axis=1))
    width = x.shape[1]
    return lax.bitcast_convert_type(rows[:, :width], x.dtype), rows[:, width:].astype(ids.dtype)


@_send_with_ids.defjvp
def _send_with_ids_jvp(send: _Send, primals: _Rows, tangents: _Rows) -> tuple[_Rows, _Rows]:
    """JAX would take the derivative through the bits to be zero."""
    x_tangent, _ = tangents
    x, ids = _send_with_ids(send, *primals)
    return (x, ids), (send(x_tangent), np.zeros(ids.shape, jax.dtypes.float0))  # type: ignore[return-value]


def _padded_all_to_all(ranks: Group, share: Fraction, x: Array) -> Array:
    """Exchanges a buffer of which balanced routing fills only `share`, and says so in its scope."""
    with jax.named_scope(f"fills_{share.numerator}_of_{share.denominator}"):
        return ranks.all_to_all(x)


def balanced_share(scope: str) -> Fraction:
    """Returns how full the buffer is, for a collective that was traced in this named scope."""
    match = re.search(r"fills_(\d+)_of_(\d+)", scope)
    return Fraction(int(match[1]), int(match[2])) if match else Fraction(1)
