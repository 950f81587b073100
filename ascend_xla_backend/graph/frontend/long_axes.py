"""Decomposes work along an axis too long for one core into the same work along shorter ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.graph.frontend.indexed import SHORT_RUN, stored_p
from ascend_xla_backend.graph.frontend.windows import padded
from ascend_xla_backend.graph.ir.reducers import REDUCERS
from ascend_xla_backend.program.dtypes import ceil_div, round_up

MAX_CUMULATED = 2048  # elements along an axis in one go
MAX_SORTED = 8192  # the same, for a sort or a top-k
RUN = 128  # elements in each run of a long cumulative operation
_CORES = 40  # roughly, on any of the chips

_LOG_SUM_EXP = replace(REDUCERS["max"], pair=jnp.logaddexp, reduce=jax.nn.logsumexp)


def _extended(x: Array, axis: int, low: int, high: int, value: float) -> Array:
    ends = [(low, high) if d == axis else (0, 0) for d in range(x.ndim)]
    return padded(x, value, ends, [1] * x.ndim)


def cumulate(x: Array, *, name: str, axis: int, reverse: bool) -> Array:
    """Computes a cumulative operation in runs, then adds to each the total of those before it."""
    size = x.shape[axis]
    runs = ceil_div(size, RUN)
    function = getattr(lax, name)
    reducer = _LOG_SUM_EXP if name == "cumlogsumexp" else REDUCERS[name.removeprefix("cum")]
    identity = reducer.identity(x.dtype)
    whole = _extended(x, axis, 0, runs * RUN - size, identity)
    parts = whole.reshape(*x.shape[:axis], runs, RUN, *x.shape[axis + 1 :])
    within = function(parts, axis + 1, reverse)
    totals = function(reducer.reduce(parts, [axis + 1]), axis, reverse)
    shift = -1 if reverse else 1
    before = lax.expand_dims(_extended(totals, axis, shift, -shift, identity), [axis + 1])
    return lax.slice_in_dim(reducer.pair(within, before).reshape(whole.shape), 0, size, 1, axis)


def sort(*operands: Array, axis: int, keys: int) -> list[Array]:
    """Sorts stably in four rounds, each of which sorts many shorter lists side by side.

    It is columnsort (Leighton, "Tight bounds on the complexity of parallel sorting", 1985), which
    needs lists of at least 2 (count - 1)^2 elements. Positions are its last key.
    """
    size = operands[0].shape[axis]
    count = 2 ** int(np.log2(size / 2) / 3)
    length = round_up(ceil_div(size, count), 2 * count)
    half = length // 2

    def prepared(x: Array) -> Array:
        last = (
            np.nan if jnp.issubdtype(x.dtype, jnp.floating) else REDUCERS["min"].identity(x.dtype)
        )
        return _extended(jnp.moveaxis(x, axis, -1), x.ndim - 1, 0, count * length - size, last)

    arrays = list(map(prepared, operands))
    shape = arrays[0].shape
    dtype = np.float32 if shape[-1] <= 2**24 else np.int32  # a float is ranked in one pass
    arrays.insert(keys, lax.broadcasted_iota(dtype, shape, len(shape) - 1))

    def in_lists(arrays: Sequence[Array]) -> list[Array]:
        lists = [x.reshape(*shape[:-1], -1, length) for x in arrays]
        return [x.reshape(*shape[:-1], -1) for x in lax.sort(lists, num_keys=keys + 1)]

    def transposed(arrays: Sequence[Array], rows: int) -> list[Array]:
        """Transposes in a kernel of its own, since a sort is slow on elements that lie apart."""
        matrices = (stored_p.bind(x).reshape(*shape[:-1], rows, -1) for x in arrays)
        return [stored_p.bind(x.swapaxes(-1, -2)).reshape(shape) for x in matrices]

    def middle(x: Array) -> Array:
        starts = lax.iota(np.int32, count - 1) * length + half
        take = partial(lax.dynamic_slice_in_dim, x, slice_size=length, axis=x.ndim - 1)
        return jax.vmap(take, out_axes=-2)(starts)

    arrays = in_lists(arrays)
    arrays = in_lists(transposed(arrays, length))
    arrays = in_lists(transposed(arrays, count))
    pairs = zip(arrays, in_lists(list(map(middle, arrays))), strict=True)
    arrays = [jnp.concatenate([x[..., :half], inner, x[..., -half:]], -1) for x, inner in pairs]
    del arrays[keys]
    return [jnp.moveaxis(x[..., :size], -1, axis) for x in arrays]


def top_k(x: Array, *, axis: int, k: int) -> list[Array]:
    """Finds the best of each part of the axis, and then the best of those."""
    x = jnp.moveaxis(x, axis, -1)
    *rest, size = x.shape
    if 4 * k > MAX_SORTED:
        key = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        key = jnp.where(key < 0, key ^ jnp.iinfo(key.dtype).max, key) if is_float else x
        positions = lax.broadcasted_iota(np.int32, x.shape, len(rest))
        _, values, columns = (y[..., :k] for y in lax.sort((~key, x, positions)))
    else:
        length = _part_length(prod(rest), size, k)
        x = _extended(x, len(rest), 0, -size % length, REDUCERS["max"].identity(x.dtype))
        values, columns = lax.top_k(x.reshape(*rest, -1, length), k)
        columns += lax.broadcasted_iota(np.int32, columns.shape, len(rest)) * length
        values, chosen = lax.top_k(values.reshape(*rest, -1), k)
        columns = jnp.take_along_axis(columns.reshape(*rest, -1), chosen, -1, mode="clip")
    return [jnp.moveaxis(y, -1, axis) for y in (values, columns)]


def _part_length(rows: int, size: int, k: int) -> int:
    """Returns the length of part that leaves the busiest core least to rank, in both rounds."""

    def work(length: int) -> int:
        parts = ceil_div(size, length)
        padding = MAX_SORTED if size % length else 0  # which takes a kernel of its own
        first = ceil_div(rows * parts, _CORES) * length
        return first + ceil_div(rows, _CORES) * parts * k + padding

    lengths = range(max(4 * k, 256), MAX_SORTED + 1)
    return min((n for n in lengths if size % n == 0 or n % 256 == 0), key=work)


def reverse(x: Array, *, dimensions: Sequence[int]) -> Array:
    """Takes rows in reverse by their addresses, and looks up the elements of a short last axis."""
    for axis in dimensions:
        size = x.shape[axis]
        if size <= MAX_SORTED or prod(x.shape[axis + 1 :]) >= SHORT_RUN:
            backwards = size - 1 - lax.iota(np.int32, size)
            x = jnp.take(x, backwards, axis, mode="clip")
            continue
        whole = _extended(x, axis, -size % 1024, 0, 0)
        parts = whole.reshape(*x.shape[:axis], -1, 1024, *x.shape[axis + 1 :])
        flipped = lax.rev(parts, (axis, axis + 1)).reshape(whole.shape)
        x = lax.slice_in_dim(flipped, 0, size, axis=axis)
    return x
