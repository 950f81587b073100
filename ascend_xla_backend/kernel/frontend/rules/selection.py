"""Searches and scans along an axis, written with reductions and shifts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.typing import DTypeLike

from ascend_xla_backend.kernel.frontend.interpreter import decomposition


@decomposition("argmax")
def argmax(x: Array, *, axes: Sequence[int], index_dtype: DTypeLike) -> Array:
    """The first position of the largest value. NaN counts as largest."""
    [axis] = axes
    x = x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
    is_best = (x == x.max(axis, keepdims=True)) | (x != x)
    position = lax.broadcasted_iota(jnp.float32, x.shape, axis)
    return jnp.where(is_best, position, x.shape[axis]).min(axis).astype(index_dtype)


@decomposition("argmin")
def argmin(x: Array, **params: Any) -> Array:
    return argmax(-x if jnp.issubdtype(x.dtype, jnp.floating) else ~x, **params)


def _scan(combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """A Hillis-Steele scan: each round doubles how far back an element has looked."""
    size = x.shape[axis]
    reach = 1
    while reach < size:
        early, late = (lax.slice_in_dim(x, a, a + size - reach, axis=axis) for a in (0, reach))
        start = size - reach if reverse else 0
        done = lax.slice_in_dim(x, start, start + reach, axis=axis)
        combined = combine(early, late)
        x = lax.concatenate([combined, done] if reverse else [done, combined], axis)
        reach *= 2
    return x


for _name, _combine in (("sum", lax.add), ("prod", lax.mul), ("max", lax.max), ("min", lax.min)):
    decomposition(f"cum{_name}")(partial(_scan, _combine))


decomposition("cumlogsumexp")(partial(_scan, jnp.logaddexp))


@decomposition("reduce")
def reduce_by_halves(
    *operands: Array, jaxpr: ClosedJaxpr, dimensions: Sequence[int], **_: Any
) -> list[Array]:
    """`lax.reduce`, whose function may be applied in any order. Initial values come last."""
    combine = jaxpr_as_fun(jaxpr)
    for _axis in operands[0].shape:
        combine = jax.vmap(combine)
    count = len(operands) // 2
    arrays = list(operands[:count])
    for axis in dimensions:
        size = arrays[0].shape[axis]
        widths = [(0, 0, 0)] * arrays[0].ndim
        widths[axis] = (0, pl.next_power_of_2(size) - size, 0)
        arrays = [lax.pad(x, a, widths) for x, a in zip(arrays, operands[count:], strict=True)]
        while arrays[0].shape[axis] > 1:
            firsts, seconds = zip(*(jnp.split(x, 2, axis) for x in arrays), strict=True)
            arrays = combine(*firsts, *seconds)
    initial = (jnp.full(arrays[0].shape, x) for x in operands[count:])
    return [x.squeeze(dimensions) for x in combine(*initial, *arrays)]


@decomposition("reduce_prod")
def product(x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    for axis in sorted(axes, reverse=True):
        x = lax.index_in_dim(lax.cumprod(x, axis), -1, axis, keepdims=False)
    return x


@decomposition("rev")
def reverse(x: Array, *, dimensions: Sequence[int]) -> Array:
    for axis in dimensions:
        x = jnp.take(x, x.shape[axis] - 1 - jnp.arange(x.shape[axis]), axis, mode="clip")
    return x


@decomposition("roll")
def roll(
    x: Array, shift: Array, *, axis: int, stride: int | None, stride_axis: int | None
) -> Array:
    size = x.shape[axis]
    if stride and stride_axis is not None:  # each row is rolled further than the one before
        shifts = shift + stride * lax.broadcasted_iota(jnp.int32, x.shape, stride_axis)
        sources = (lax.broadcasted_iota(jnp.int32, x.shape, axis) - shifts) % size
        return jnp.take_along_axis(x, sources, axis, mode="promise_in_bounds")
    return lax.dynamic_slice_in_dim(lax.concatenate([x, x], axis), size - shift % size, size, axis)
