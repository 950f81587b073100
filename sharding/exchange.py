"""Dispatches tokens to the ranks that hold their experts, and combines the results.

Buffers are sized for the worst routing, so no token is ever dropped.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from sharding.collectives import Group
from sharding.layout import Layout

# Each tp rank routes up to so many tokens itself. Sharing them out would cost a collective.
MAX_ROUTED_BY_ALL = 256

# From tokens [tokens, embed] and which are real, to each one's distinct experts and their weights,
# both [tokens, k]. An id equal to the number of experts chooses none.
Router = Callable[[Array, Array], tuple[Array, Array]]
_Rows = tuple[Array, Array]  # tokens, and the id of the expert for each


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
    layout: Layout, x: Array, real: Array, route: Router, experts: LocalExperts, wire: DTypeLike
) -> Array:
    """Returns this rank's partial sum of the experts' weighted outputs for x [tokens, embed].

    The tp ranks all hold the same x, and those that split the experts' matrices have the other
    terms of the sum. Activations travel in the type `wire`.
    """
    ranks = expert_ranks(layout)
    if ranks.size == 1:
        return experts.mix(x, *route(x, real))
    sharers = expert_ranks(layout, "tp")
    if layout.exchange == "all_gather":
        return _by_all_gather(layout, x, real, route, experts, wire)
    own = sharers.local_shard(x)
    chosen, weights = route(own, sharers.local_shard(real))
    mixed = _by_all_to_all(ranks, own.astype(wire), chosen, weights, experts)
    term = jnp.zeros((sharers.size, *mixed.shape), mixed.dtype).at[sharers.index()].set(mixed)
    return term.reshape(-1, x.shape[1])[: len(x)]


def _by_all_gather(
    layout: Layout, x: Array, real: Array, route: Router, experts: LocalExperts, wire: DTypeLike
) -> Array:
    """Every rank sees every token, and takes the choices that fall on its own experts."""
    ranks = expert_ranks(layout)
    replicas = expert_ranks(layout, "dp", "sp")
    is_shared_out = len(x) > MAX_ROUTED_BY_ALL
    sharers = expert_ranks(layout, "tp") if is_shared_out else Group(layout, ())
    chosen, weights = route(sharers.local_shard(x), sharers.local_shard(real))
    if (routers := ranks if is_shared_out else replicas).size > 1:
        routes = routers.all_gather(jnp.stack([chosen.astype(weights.dtype), weights], axis=1))
        routes = routes.reshape(replicas.size, -1, *routes.shape[1:])[:, : len(x)]
        ids, weights = jnp.unstack(routes.reshape(-1, *routes.shape[2:]), axis=1)
        chosen = ids.astype(chosen.dtype)
    local = chosen - ranks.index() * experts.count
    local = jnp.where((local >= 0) & (local < experts.count), local, experts.count)
    tokens = replicas.all_gather(x.astype(wire))  # tp ranks hold the same ones already
    with _padded(Fraction(1, ranks.size)):
        mixed = experts.mix(tokens, local, weights)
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

    with _padded(Fraction(chosen.size, ranks.size * capacity)):
        arrived, arrived_ids = _dispatch(ranks, x[sources], ids)
        ones = jnp.ones((len(arrived), 1), weights.dtype)
        results = experts.mix(arrived, arrived_ids[:, None], ones)
        results = ranks.all_to_all(results.astype(x.dtype))
    returned = results.at[place.reshape(tokens, k)].get(mode="fill", fill_value=0)
    return (returned * weights[..., None]).sum(1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _dispatch(ranks: Group, x: Array, ids: Array) -> _Rows:
    """Exchanges rows and their experts' ids. An id rides behind its row, to save a collective."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    rows = ranks.all_to_all(jnp.column_stack([bits, ids.astype(bits.dtype)]))
    return lax.bitcast_convert_type(rows[:, :-1], x.dtype), rows[:, -1].astype(ids.dtype)


@_dispatch.defjvp
def _dispatch_jvp(ranks: Group, primals: _Rows, tangents: _Rows) -> tuple[_Rows, _Rows]:
    """JAX would take the derivative through the bits to be zero."""
    x_tangent, ids_tangent = tangents
    return _dispatch(ranks, *primals), (ranks.all_to_all(x_tangent), ids_tangent)


def _padded(share: Fraction) -> AbstractContextManager[None]:
    """Marks work on buffers of which balanced routing fills only `share`."""
    return jax.named_scope(f"fills_{share.numerator}_of_{share.denominator}")


def balanced_share(scope: str) -> Fraction:
    """Returns how full the buffers are, for an operation that was traced in this named scope."""
    match = re.search(r"fills_(\d+)_of_(\d+)", scope)
    return Fraction(int(match[1]), int(match[2])) if match else Fraction(1)
