"""Decomposes convolutions and pooling into slices of the operand, one for each tap of the window.

A few taps each get code of their own. More are a gather, whose taps are a loop.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.graph.frontend.indexed import pick_p, stored_p
from ascend_xla_backend.graph.ir.nodes import Addressing
from ascend_xla_backend.graph.ir.reducers import REDUCERS
from ascend_xla_backend.jax_types import Params

FEW_TAPS = 16
SHALLOW = 16  # input channels, below which a tap's matmul leaves most of the cube idle

_Padding = Sequence[tuple[int, int]]  # before and after each dimension


class _Window(NamedTuple):
    """A window that slides along the last dimensions of an array."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]

    def places(self, x: Array) -> list[int]:
        """Returns how many places it takes along each of those dimensions."""
        lengths = x.shape[x.ndim - len(self.sizes) :]
        each = zip(lengths, *self, strict=True)
        return [(n - 1 - (size - 1) * step) // stride + 1 for n, size, stride, step in each]


def _taps(x: Array, window: _Window) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yields each position in a window, with the elements it meets as the window slides."""
    kept = x.ndim - len(window.sizes)
    reach = np.multiply(np.subtract(window.sizes, 1), window.dilation)
    for tap in product(*map(range, window.sizes)):
        starts = np.multiply(tap, window.dilation)
        ends = x.shape[kept:] - reach + starts
        bounds = [0] * kept + starts.tolist(), [*x.shape[:kept], *ends.tolist()]
        yield tap, lax.slice(x, *bounds, [1] * kept + list(window.strides))


def _patches(x: Array, window: _Window) -> Array:
    """Returns what a window meets, as [the other dimensions..., taps..., places...].

    Along each dimension, the longer of the two is a slice, and the shorter moves its start.
    """
    count = len(window.sizes)
    kept = x.ndim - count
    shape = [*x.shape[:kept], *window.sizes, *window.places(x)]
    steps = [*[1] * kept, *window.dilation, *window.strides]
    if tuple(window.sizes) == tuple(window.strides) and set(window.dilation) == {1}:
        pairs = list(zip(window.places(x), window.sizes, strict=True))
        x = lax.slice(x, [0] * x.ndim, [*x.shape[:kept], *map(prod, pairs)])
        x = x.reshape(*x.shape[:kept], *(size for pair in pairs for size in pair))
        return x.transpose(*range(kept), *range(kept + 1, x.ndim, 2), *range(kept, x.ndim, 2))
    spans = list(shape)
    strides = [1] * len(shape)
    followed = list(range(kept))
    moved = {}
    for d in range(kept, x.ndim):
        short, long = sorted((d, d + count), key=lambda own: shape[own])
        spans[long] = (shape[long] - 1) * steps[long] + 1
        strides[long] = steps[long]
        followed.append(long)
        if shape[short] > 1:
            moved[d] = short
    if not moved:
        ends = [spans[own] for own in followed]
        return lax.slice(x, [0] * x.ndim, ends, [strides[own] for own in followed]).reshape(shape)
    starts = [lax.broadcasted_iota(np.int32, spans, own) * steps[own] for own in moved.values()]
    picked = pick_p.bind(x, *starts, addressing=Addressing(tuple(moved), tuple(followed)))
    return lax.slice(picked, [0] * len(spans), spans, strides)


def padded(x: Array, value: float, padding: _Padding, dilation: Sequence[int]) -> Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, np.asarray(value, x.dtype), config)


def convolve(x: Array, taps: Array, *, dtype: np.dtype, few: int, params: Params) -> Array:
    """Computes `conv_general_dilated`, with code for each tap if there are at most `few`."""
    numbers = params["dimension_numbers"]
    x = x.transpose(numbers.lhs_spec)
    taps = taps.transpose(numbers.rhs_spec)
    groups = params["feature_group_count"] * params["batch_group_count"]
    wide = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32
    x = padded(x, 0, ((0, 0), (0, 0), *params["padding"]), (1, 1, *params["lhs_dilation"]))
    if params["batch_group_count"] > 1:
        x = x.reshape(groups, -1, *x.shape[1:]).swapaxes(0, 1)
    else:
        x = x.reshape(len(x), groups, -1, *x.shape[2:])
    taps = taps.reshape(groups, -1, *taps.shape[1:])  # group, output, input, space
    window = _Window(taps.shape[3:], params["window_strides"], params["rhs_dilation"])

    def product_of(met: Array, taps: Array) -> Array:
        summed = tuple(range(2, taps.ndim))
        numbers = (summed, summed), ((1,), (0,))
        return lax.dot_general(met, taps, numbers, preferred_element_type=wide)

    if prod(window.sizes) <= few:
        y = reduce(lax.add, (product_of(met, taps[(..., *tap)]) for tap, met in _taps(x, window)))
    elif taps.shape[2] < SHALLOW <= taps.shape[1]:  # one deep matmul, for many shallow ones
        met = _patches(x, window)
        depth = prod(taps.shape[2:])
        met = stored_p.bind(met).reshape(len(x), groups, depth, -1)
        y = product_of(met, stored_p.bind(taps).reshape(groups, -1, depth))
        y = y.reshape(groups, len(x), *window.places(x), -1)
    else:
        y = product_of(_patches(x, window), taps)
    y = jnp.moveaxis(y, (0, -1), (1, 2))  # batch, group, output, space
    y = y.reshape(len(y), -1, *y.shape[3:]).astype(dtype)
    return y.transpose(np.argsort(numbers.out_spec))


def _window_of(params: Params) -> _Window:
    sizes = params["window_dimensions"]
    return _Window(sizes, params["window_strides"], params.get("window_dilation", [1] * len(sizes)))


def pool(x: Array, *, name: str, few: int, params: Params) -> Array:
    """Reduces each window with the reducer of that name."""
    reducer = REDUCERS[name]
    window = _window_of(params)
    x = padded(x, reducer.identity(x.dtype), params["padding"], params["base_dilation"])
    if prod(window.sizes) <= few:
        return reduce(reducer.pair, (met for _, met in _taps(x, window)))
    return reducer.reduce(_patches(x, window), range(x.ndim))


def _tap_numbers(patches: Array) -> Array:
    """Numbers the taps in order, for an array of [taps..., places...]."""
    sizes = patches.shape[: patches.ndim // 2]
    lines = (lax.broadcasted_iota(np.float32, patches.shape, d) for d in range(len(sizes)))
    return reduce(lax.add, (line * prod(sizes[d + 1 :]) for d, line in enumerate(lines)))


def _winning_taps(x: Array, params: Params) -> Array:
    """Returns the number of the first tap at which each window meets its extreme."""
    reducer = REDUCERS["max" if params["select_prim"] is lax.ge_p else "min"]
    dilation = params.get("base_dilation", [1] * x.ndim)
    x = padded(x, reducer.identity(x.dtype), params["padding"], dilation)
    patches = _patches(x, _window_of(params))
    taps = range(x.ndim)
    is_best = patches == reducer.reduce(patches, taps)[(None,) * x.ndim]
    return jnp.where(is_best, _tap_numbers(patches), np.inf).min(taps)


def pool_tangent(tangent: Array, x: Array, *, params: Params) -> Array:
    """Computes `select_and_gather_add`: the tangent of each window's extreme."""
    winners = _winning_taps(x, params)
    spread = padded(tangent, 0, params["padding"], params["base_dilation"])
    patches = _patches(spread, _window_of(params))
    is_winner = _tap_numbers(patches) == winners[(None,) * winners.ndim]
    return jnp.where(is_winner, patches, 0).sum(range(winners.ndim))


def pool_gradient(source: Array, x: Array, *, params: Params) -> Array:
    """Computes `select_and_scatter_add`: an element sums `source` over the windows it won."""
    sizes, strides, _ = _window_of(params)
    ones = [1] * x.ndim
    padding = []
    for d, (low, _) in enumerate(params["padding"]):
        padding.append(
            (sizes[d] - 1 - low, x.shape[d] + low - 1 - (source.shape[d] - 1) * strides[d])
        )
    # Seen from an element, the windows that hold it come in the reverse order of their taps.
    winners, sources = (
        _patches(padded(each, 0, padding, strides), _Window(sizes, ones, ones))
        for each in (_winning_taps(x, params), source)
    )
    has_won = winners == prod(sizes) - 1 - _tap_numbers(winners)
    return jnp.where(has_won, sources, 0).sum(range(x.ndim))
