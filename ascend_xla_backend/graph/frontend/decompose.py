"""Decomposes primitives that the graph lacks into JAX functions of those that it has."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.ir.nodes import DotNumbers
from ascend_xla_backend.graph.ir.reducers import REDUCERS
from ascend_xla_backend.jax_types import Function
from ascend_xla_backend.kernel.frontend.blocks import bits_of, dtype_name
from ascend_xla_backend.kernel.frontend.rules import selection, shapes
from ascend_xla_backend.program.dtypes import ceil_div

RUN = 128  # elements in each run of a long cumulative operation
MAX_TAPS = 128  # each is a copy of the code
MAX_SEARCHED = 2**28  # elements that a gather compares


_Padding = Sequence[tuple[int, int]]  # before and after each dimension


def _taps(
    x: Array, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yields each position in a sliding window, with the elements it meets as the window slides."""
    if prod(window) > MAX_TAPS:
        raise AscendError(f"its window has {prod(window)} taps.", fix=f"Use at most {MAX_TAPS}.")
    for tap in product(*map(range, window)):
        starts = [n * step for n, step in zip(tap, dilation, strict=True)]
        spare = [(size - 1 - n) * step for size, n, step in zip(window, tap, dilation, strict=True)]
        yield tap, lax.slice(x, starts, np.subtract(x.shape, spare).tolist(), strides)


def _padded(x: Array, value: float, padding: _Padding, dilation: Sequence[int]) -> Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, np.asarray(value, x.dtype), config)


def _convolve(
    x: Array, taps: Array, *, dimension_numbers: lax.ConvDimensionNumbers, **params: Any
) -> Array:
    if params["batch_group_count"] != 1:
        raise AscendError("batch groups are not supported.", fix="Use feature groups.")
    x = x.transpose(dimension_numbers.lhs_spec)
    taps = taps.transpose(dimension_numbers.rhs_spec)
    dtype = params["preferred_element_type"] or x.dtype
    groups = params["feature_group_count"]
    wide = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32
    x = _padded(x, 0, ((0, 0), (0, 0), *params["padding"]), (1, 1, *params["lhs_dilation"]))
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    taps = taps.reshape(groups, -1, *taps.shape[1:])
    window = (taps.shape[3:], params["window_strides"], params["rhs_dilation"])
    numbers = ((2,), (2,)), ((1,), (0,))
    products = (
        lax.dot_general(met, taps[(..., *tap[3:])], numbers, preferred_element_type=wide)
        for tap, met in _taps(x, *((1, 1, 1, *each) for each in window))
    )
    y = jnp.moveaxis(reduce(lax.add, products), (0, -1), (1, 2))  # batch, group, output, space
    y = y.reshape(len(y), -1, *y.shape[3:]).astype(dtype)
    return y.transpose(np.argsort(dimension_numbers.out_spec))


def _pool(combine: Callable[[Array, Array], Array], neutral: float) -> Callable[..., Array]:
    def pool(x: Array, *, padding: _Padding, base_dilation: Sequence[int], **params: Any) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise AscendError(
                "only floating-point windows are supported.", fix="Convert the array."
            )
        window = (params[f"window_{name}"] for name in ("dimensions", "strides", "dilation"))
        x = _padded(x, neutral, padding, base_dilation)
        return reduce(combine, (met for _, met in _taps(x, *window)))

    return pool


def _choose(
    which: Array, *operands: Array, branches: Sequence[ClosedJaxpr], **_: Any
) -> list[Array]:
    """Decomposes `cond` into a select. Every branch runs."""
    results = [jaxpr_as_fun(branch)(*operands) for branch in branches]
    return [lax.select_n(which, *choices) for choices in zip(*results, strict=True)]


def _gather(
    x: Array, indices: Array, *, dimension_numbers: lax.GatherDimensionNumbers, **params: Any
) -> Array:
    """Compares each index with every position, since a block's address cannot depend on data."""
    numbers = dimension_numbers
    sizes = params["slice_sizes"]
    picked = tuple(numbers.start_index_map)
    batches = numbers.operand_batching_dims
    rest = [d for d in range(x.ndim) if d not in (*picked, *batches)]
    if set(picked) != set(numbers.collapsed_slice_dims) or any(sizes[d] < x.shape[d] for d in rest):
        raise AscendError(
            "it can pick single positions, but no ranges.", fix="Slice the array first."
        )
    batch = indices.shape[:-1]
    searched = [x.shape[d] for d in picked]
    shape = (*batch, *(x.shape[d] for d in rest), *searched)
    if prod(shape) > MAX_SEARCHED:
        raise AscendError(
            "the table is too large to search.", fix="Index it outside the tiled function."
        )
    places = [*numbers.start_indices_batching_dims, *range(len(batch), len(shape))]
    x = x.transpose([[*batches, *rest, *picked][n] for n in np.argsort(places)])
    x = lax.broadcast_in_dim(x, shape, sorted(places))
    found = []
    inside = []
    axes = tuple(range(len(shape) - len(picked), len(shape)))
    for number, (axis, size) in enumerate(zip(axes, searched, strict=True)):
        index = lax.expand_dims(indices[..., number], range(len(batch), len(shape)))
        found.append(lax.broadcasted_iota(index.dtype, shape, axis) == index.clip(0, size - 1))
        inside.append(((index >= 0) & (index < size)).squeeze(axes))
    y = jnp.where(reduce(jnp.logical_and, found), x, 0).sum(axes).astype(x.dtype)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        y = jnp.where(reduce(jnp.logical_and, inside), y, params["fill_value"])
    return jnp.moveaxis(y, range(len(batch), y.ndim), numbers.offset_dims)


def change_width(x: Array, *, dtype: np.dtype) -> Array:
    """Bitcasts to another width. The narrower type has one more axis, from the lowest bits up."""
    old, new = (bits_of(dtype_name(each)) for each in (x.dtype, dtype))
    bits = lax.bitcast_convert_type(x, f"uint{old}").astype(np.uint32)
    if old > new:
        shifts = lax.broadcasted_iota(np.uint32, (*x.shape, old // new), x.ndim) * new
        bits = (bits[..., None] >> shifts) & (2**new - 1)
    else:
        bits = reduce(lax.add, (bits[..., n] << (n * old) for n in range(new // old)))
    return lax.bitcast_convert_type(bits.astype(f"uint{new}"), dtype)


def multiply_and_sum(
    a: Array, b: Array, *, dimension_numbers: DotNumbers, dtype: np.dtype
) -> Array:
    """Computes a dot_general on the vector cores."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    wide = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32
    a_free = [d for d in range(a.ndim) if d not in (*a_summed, *a_batch)]
    b_free = [d for d in range(b.ndim) if d not in (*b_summed, *b_batch)]
    a = a.transpose(*a_batch, *a_free, *a_summed)
    b = b.transpose(*b_batch, *b_free, *b_summed)
    middle = len(a_batch) + len(a_free)
    a = lax.expand_dims(a.astype(wide), range(middle, middle + len(b_free)))
    b = lax.expand_dims(b.astype(wide), range(len(a_batch), middle))
    return (a * b).sum(range(middle + len(b_free), a.ndim)).astype(dtype)


def in_two_levels(x: Array, *, name: str, axis: int, reverse: bool) -> Array:
    """Computes a cumulative operation in runs, then adds to each the total of those before it."""
    size = x.shape[axis]
    runs = ceil_div(size, RUN)
    cumulate = getattr(lax, name)
    reducer = REDUCERS[name.removeprefix("cum")]

    def padded(x: Array, low: int, high: int) -> Array:
        ends = [(low, high) if d == axis else (0, 0) for d in range(x.ndim)]
        return _padded(x, reducer.identity(x.dtype), ends, [1] * x.ndim)

    whole = padded(x, 0, runs * RUN - size)
    parts = whole.reshape(*x.shape[:axis], runs, RUN, *x.shape[axis + 1 :])
    within = cumulate(parts, axis + 1, reverse)
    totals = cumulate(reducer.reduce(parts, [axis + 1]), axis, reverse)
    before = lax.expand_dims(padded(totals, *((-1, 1) if reverse else (1, -1))), [axis + 1])
    return lax.slice_in_dim(reducer.pair(within, before).reshape(whole.shape), 0, size, 1, axis)


DECOMPOSITIONS: dict[str, Function] = {
    "argmax": selection.argmax,
    "argmin": selection.argmin,
    "cond": _choose,
    "conv_general_dilated": _convolve,
    "pad": shapes.pad,
    "reduce_window_max": _pool(lax.max, -np.inf),
    "reduce_window_min": _pool(lax.min, np.inf),
    "reduce_window_sum": _pool(lax.add, 0),
    "split": shapes.split,
    "stack": shapes.stack,
    "tile": shapes.tile,
    "unstack": shapes.unstack,
}
