"""Searches and scans along an axis, written with reductions and shifts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.interpreter import decomposition


def _first_best(x: Array, axis: int, allowed: Array | bool = True) -> tuple[Array, Array]:
    """The largest allowed value and its first position, as float32. NaN counts as largest."""
    lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    best = jnp.where(allowed, x, lowest).max(axis, keepdims=True)
    position = lax.broadcasted_iota(jnp.float32, x.shape, axis)
    is_best = ((x == best) | (x != x)) & allowed
    return best, jnp.where(is_best, position, x.shape[axis]).min(axis, keepdims=True)


@decomposition("argmax")
def argmax(x: Array, *, axes: Sequence[int], index_dtype: DTypeLike) -> Array:
    x = x.astype(jnp.float32) if x.dtype == bool else x
    _, position = _first_best(x, axes[0])
    return position.squeeze(axes).astype(index_dtype)


@decomposition("argmin")
def argmin(x: Array, **params: Any) -> Array:
    return argmax(-x if jnp.issubdtype(x.dtype, jnp.floating) else ~x, **params)


@decomposition("top_k")
def top_k(x: Array, *, k: int, axis: int = -1, **_: Any) -> list[Array]:
    """Takes the best that is left, k times. Ties go to the lower index."""
    axis %= x.ndim
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])

    def take(rank: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, indices, left = carry
        best, position = _first_best(x, axis, left)
        here = lax.broadcasted_iota(jnp.int32, shape, axis) == rank
        left &= lax.broadcasted_iota(jnp.float32, x.shape, axis) - position != 0
        return jnp.where(here, best, values), jnp.where(here, position, indices), left

    start = jnp.zeros(shape, x.dtype), jnp.zeros(shape, jnp.float32), jnp.ones(x.shape, bool)
    values, indices, _left = lax.fori_loop(0, k, take, start)
    return [values, indices.astype(jnp.int32)]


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
    if stride:
        raise AscendError("a roll with a stride is not supported.", fix="Roll each row by itself.")
    size = x.shape[axis]
    return lax.dynamic_slice_in_dim(lax.concatenate([x, x], axis), size - shift % size, size, axis)
