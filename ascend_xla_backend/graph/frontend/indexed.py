"""Decomposes gathers, scatters and dynamic slices into the graph's three ways to index by data.

`pick` loads slices by their addresses, `look_up` finds single elements in a table that a core
holds, and `put` stores slices by their addresses. Each is a primitive that only `translate` knows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from ascend_xla_backend.graph.ir.nodes import Addressing
from ascend_xla_backend.graph.ir.reducers import REDUCERS
from ascend_xla_backend.jax_types import Params

SHORT_RUN = 16  # adjacent elements: fewer are not worth a transfer of their own
LONGEST_TABLE = 2**17  # elements that a core reads for its look-ups
TRANSFER = 1024  # elements of a table that a core reads in the time of one transfer by address
MAX_COMPARED = 2**26  # pairs of an update and a place, if each update is one element
MAX_SELECTED = 2**22  # the same, times the elements of an update
FEW_UPDATES = 8  # that one core makes in order sooner than repeats can be found
MAX_PAIRED = 8192  # updates whose repeats are found by comparing every pair

pick_p = Primitive("ascend_pick")
pick_p.def_abstract_eval(lambda x, *starts, addressing: ShapedArray(starts[0].shape, x.dtype))
look_up_p = Primitive("ascend_look_up_table")
look_up_p.def_abstract_eval(lambda x, position, *, places: ShapedArray(position.shape, x.dtype))
put_p = Primitive("ascend_put")
put_p.def_abstract_eval(lambda x, *_, **params: ShapedArray(x.shape, x.dtype))
stored_p = Primitive("ascend_stored")  # its operand, which a kernel of its own must store
stored_p.def_abstract_eval(lambda x: ShapedArray(x.shape, x.dtype))

# The reducer with which each kind of scatter combines an update with what was there.
SCATTERS = {
    "scatter": None,
    "scatter-add": "sum",
    "scatter-sub": "sum",
    "scatter-mul": "prod",
    "scatter-max": "max",
    "scatter-min": "min",
}


@dataclass(frozen=True)
class _Windows:
    """Slices of an array of shape `source`, which together make an array of `shape`."""

    source: tuple[int, ...]
    shape: tuple[int, ...]
    starts: dict[int, Array]  # for some dimensions of the source. Each broadcasts to `shape`
    followed: dict[int, int]  # the dimension of `shape` with which one of the source advances

    @property
    def addressing(self) -> Addressing:
        followed = tuple(self.followed.get(d) for d in range(len(self.source)))
        return Addressing(tuple(self.starts), followed)

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape of the starts, which is 1 wherever none of them varies."""
        return np.broadcast_shapes(*(x.shape for x in self.starts.values()))

    @property
    def shared(self) -> dict[int, int]:
        """The dimensions along which each start has its own part of the source."""
        return {d: own for d, own in self.followed.items() if self.batch[own] > 1}

    def extent(self, d: int) -> int:
        return self.shape[self.followed[d]] if d in self.followed else 1

    def clamped(self, d: int) -> Array:
        return lax.clamp(0, self.starts[d], self.source[d] - self.extent(d))

    def spread(self, x: Array) -> Array:
        return jnp.broadcast_to(x, self.shape)

    def is_inside(self) -> Array:
        pairs = self.starts.items()
        bounds = ((x >= 0) & (x <= self.source[d] - self.extent(d)) for d, x in pairs)
        return reduce(lax.bitwise_and, bounds)


class _Numbers(NamedTuple):
    """What the dimension numbers of a gather and of a scatter have in common."""

    windows: Sequence[int]  # dimensions of the slices' array
    collapsed: Sequence[int]  # of the source, as are the next two
    picked: Sequence[int]
    batching: Sequence[int]
    index_batching: Sequence[int]


def _as_int32(index: Array) -> Array:
    if index.dtype == np.uint32:
        index = lax.min(index, np.uint32(2**31 - 1))
    return lax.convert_element_type(index, np.int32)


def _windows(x: Array, indices: Array, shape: Sequence[int], numbers: _Numbers) -> _Windows:
    batch = [d for d in range(len(shape)) if d not in numbers.windows]
    sliced = [d for d in range(x.ndim) if d not in (*numbers.collapsed, *numbers.batching)]
    followed = dict(zip(sliced, numbers.windows, strict=True))
    followed.update(zip(numbers.batching, (batch[d] for d in numbers.index_batching), strict=True))
    starts = {}
    for number, d in enumerate(numbers.picked):
        start = _as_int32(lax.index_in_dim(indices, number, -1, keepdims=False))
        starts[d] = lax.expand_dims(start, numbers.windows)
    return _Windows(x.shape, tuple(shape), starts, followed)


def _one_window(x: Array, shape: Sequence[int], starts: Sequence[Array]) -> _Windows:
    dimensions = range(x.ndim)
    moving = [d for d in dimensions if shape[d] < x.shape[d]]
    own = {d: lax.expand_dims(_as_int32(starts[d]), dimensions) for d in moving}
    return _Windows(x.shape, tuple(shape), own, {d: d for d in dimensions})


# Reading


def gather(x: Array, indices: Array, *, shape: Sequence[int], params: Params) -> Array:
    windows = _windows(x, indices, shape, _Numbers(*params["dimension_numbers"]))
    y = _read(x, windows)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return y
    return _where(windows.is_inside(), y, params["fill_value"])


def dynamic_slice(x: Array, *starts: Array, shape: Sequence[int]) -> Array:
    return _read(x, _one_window(x, shape, starts))


def _where(condition: Array, x: Array, other: ArrayLike) -> Array:
    return jnp.where(condition, x, jnp.asarray(other, x.dtype))


def _read(x: Array, windows: _Windows) -> Array:
    """Takes long runs, or a few elements of a large table, by address. It looks up the rest."""
    run = 1
    for d in reversed(range(x.ndim)):
        run *= 1 if d in windows.shared else windows.extent(d)
        if d in windows.starts or d in windows.shared:
            break
    tables = prod(x.shape[d] for d in windows.shared)
    length = x.size // tables
    transfers = prod(windows.shape) // tables // run
    is_cheap = length <= min(LONGEST_TABLE, TRANSFER * transfers)
    is_single = prod(windows.batch) == 1 and run > 1
    if run < SHORT_RUN and is_cheap and not (is_single and transfers == 1):
        return _look_up(x, windows)
    starts = (windows.spread(windows.clamped(d)) for d in windows.starts)
    picked: Array = pick_p.bind(x, *starts, addressing=windows.addressing)
    return picked


def _look_up(x: Array, windows: _Windows) -> Array:
    shared = windows.shared
    searched = [d for d in range(x.ndim) if d not in shared]
    position = jnp.zeros((), np.int32)
    for number, d in enumerate(searched):
        parts = [windows.clamped(d)] if d in windows.starts else []
        if windows.extent(d) > 1:
            parts.append(lax.broadcasted_iota(np.int32, windows.shape, windows.followed[d]))
        position = sum(parts, position * x.shape[d]) if number else sum(parts, position)
    table = x.transpose(*shared, *searched).reshape(*(x.shape[d] for d in shared), -1)
    found: Array = look_up_p.bind(table, windows.spread(position), places=tuple(shared.values()))
    return found


# Writing


def scatter(
    x: Array, indices: Array, updates: Array, *, name: str, in_place: bool, params: Params
) -> Array:
    """`in_place` says that `x` is in memory already, so only what changes should be written."""
    windows = _windows(x, indices, updates.shape, _Numbers(*params["dimension_numbers"]))
    updates = -updates if name == "scatter-sub" else updates
    drops = params["mode"] != lax.GatherScatterMode.CLIP
    return _write(x, updates, windows, SCATTERS[name], drops, params["unique_indices"], in_place)


def scatter_at_origin(x: Array, updates: Array, *, name: str, params: Params) -> Array:
    """Decomposes a scatter whose indices have no components, as that of `x.at[:].set(y)` has."""
    numbers = params["dimension_numbers"]
    batch = [size for d, size in enumerate(updates.shape) if d not in numbers.update_window_dims]
    with_leading_axis = numbers._replace(
        inserted_window_dims=(0, *(d + 1 for d in numbers.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0,),
        operand_batching_dims=tuple(d + 1 for d in numbers.operand_batching_dims),
    )
    params = {**params, "dimension_numbers": with_leading_axis}
    zeros = jnp.zeros((*batch, 1), np.int32)
    return scatter(x[None], zeros, updates, name=name, in_place=False, params=params)[0]


def dynamic_update_slice(x: Array, update: Array, *starts: Array, in_place: bool) -> Array:
    if update.shape == x.shape:
        return update
    return _write(x, update, _one_window(x, update.shape, starts), None, False, True, in_place)


def _write(
    x: Array,
    updates: Array,
    windows: _Windows,
    reducer: str | None,
    drops: bool,
    is_unique: bool,
    in_place: bool,
) -> Array:
    count = prod(windows.batch) // prod(x.shape[d] for d in windows.shared)
    is_pointwise = all(
        windows.extent(d) == (1 if d in windows.starts else size) for d, size in enumerate(x.shape)
    )
    is_elementwise = updates.size == prod(windows.batch)
    is_few = count == 1 or count * x.size <= (MAX_COMPARED if is_elementwise else MAX_SELECTED)
    if is_pointwise and is_few and not in_place:
        return _by_comparison(x, updates, windows, reducer, drops)
    is_kept = windows.is_inside() if drops else jnp.array(True)
    is_unique |= count == 1
    is_apart = all(windows.extent(d) == 1 for d in windows.starts)  # or else they are the same
    if not (is_unique or reducer) and is_apart and count > FEW_UPDATES:
        is_kept &= _is_last(windows, is_kept)
        is_unique = True
    starts = (windows.clamped(d) for d in windows.starts)
    written: Array = put_p.bind(
        x,
        updates,
        *map(windows.spread, (is_kept.astype(np.int32), *starts)),
        addressing=windows.addressing,
        reducer=reducer,
        is_unique=is_unique,
    )
    return written


def _is_last(windows: _Windows, is_kept: Array) -> Array:
    """Marks the last update to each place, so that all the cores can make those in any order."""
    place = jnp.zeros(windows.batch, np.int32)
    for d, own in windows.shared.items():
        place = place * windows.source[d] + lax.broadcasted_iota(np.int32, windows.batch, own)
    for d in windows.starts:
        place = place * windows.source[d] + windows.clamped(d)
    place = jnp.where(is_kept, place, -1).reshape(-1)
    order = lax.iota(np.int32, place.size)
    if place.size <= MAX_PAIRED:
        is_last = jnp.where(place[:, None] == place, order, 0).max(1) == order
        return is_last.reshape(windows.batch)
    places, order = lax.sort((place, order), num_keys=1)
    ends = (places != jnp.append(places[1:], -1)).astype(np.int32)
    return jnp.zeros_like(ends).at[order].set(ends, unique_indices=True).reshape(windows.batch) > 0


def _by_comparison(
    x: Array, updates: Array, windows: _Windows, reducer: str | None, drops: bool
) -> Array:
    """Scatters by comparing every update's place with every place. That fuses with what is near."""
    followed = {d: own for d, own in sorted(windows.followed.items()) if d not in windows.starts}
    listed = [d for d in range(updates.ndim) if d not in followed.values()]

    def aligned(y: Array) -> Array:
        """Gives an array like `updates` a leading dimension of updates, then those of `x`."""
        y = y.transpose(*listed, *followed.values())
        y = y.reshape(-1, *y.shape[len(listed) :])
        return lax.expand_dims(y, [d + 1 for d in range(x.ndim) if d not in followed])

    def is_at(d: int) -> Array:
        start = aligned(windows.starts[d] if drops else windows.clamped(d))
        shape = [x.shape[d] if axis == d + 1 else 1 for axis in range(x.ndim + 1)]
        return start == lax.broadcasted_iota(np.int32, shape, d + 1)

    hits = reduce(jnp.logical_and, map(is_at, windows.starts))
    updates = aligned(updates)
    if reducer:
        if x.dtype == np.bool_:
            reducer = "or" if reducer in ("sum", "max") else "and"
        combine = REDUCERS[reducer]
        chosen = _where(hits, updates, combine.identity(x.dtype))
        return combine.pair(x, combine.reduce(chosen, [0]))
    if len(updates) == 1:
        return jnp.where(hits[0], updates[0], x)
    last = _where(hits, lax.broadcasted_iota(np.int32, hits.shape, 0), -1).max(0)
    take = partial(jnp.take_along_axis, axis=0, mode="clip")
    return jnp.where(last >= 0, take(updates, last[None])[0], x)
