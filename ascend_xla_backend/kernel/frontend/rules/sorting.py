"""Stable sorting and top-k, of any type and length, from the ranking of float32 keys."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import Context, Results, decomposition, rule
from ascend_xla_backend.kernel.frontend.rules.lookup import look_up
from ascend_xla_backend.kernel.frontend.rules.ranking import longest_row, rank


@rule("sort")
def sort(context: Context, *operands: Block, dimension: int, num_keys: int, **_: Any) -> Results:
    def along_rows(*arrays: Array) -> list[Array]:
        rows = [_as_rows(x, dimension) for x in arrays]
        results = _sort_rows(rows, num_keys, longest_row(context))
        return [_from_rows(x, arrays[0].shape, dimension) for x in results]

    return context.call(along_rows, *operands)


@rule("top_k")
def top_k(context: Context, x: Block, *, k: int, axis: int = -1, **_: Any) -> Results:
    def along_rows(x: Array) -> list[Array]:
        results = _top_of_rows(_as_rows(x, axis), k, longest_row(context))
        return [_from_rows(result, x.shape, axis) for result in results]

    return context.call(along_rows, x)


@decomposition("approx_top_k")
def exact_top_k(x: Array, *, k: int, reduction_dimension: int, **params: Any) -> list[Array]:
    """The exact result meets any target of recall."""
    if not params["aggregate_to_topk"]:
        raise AscendError("its candidates are not defined.", fix="Leave `aggregate_to_topk` on.")
    sign = 1 if params["is_max_k"] else -1
    values, indices = lax.top_k(x * sign, k, axis=reduction_dimension)
    return [values * sign, indices]


def _in_total_order(compare: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Compares floats by sign and magnitude, so that NaN has a place, as `searchsorted` needs."""

    def place(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    return compare(place(a), place(b))


for _compare in (lax.eq, lax.lt, lax.le):
    decomposition(f"{_compare.__name__}_to")(partial(_in_total_order, _compare))


def _as_rows(x: Array, axis: int) -> Array:
    return jnp.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])


def _from_rows(rows: Array, shape: Sequence[int], axis: int) -> Array:
    others = [size for other, size in enumerate(shape) if other != axis % len(shape)]
    return jnp.moveaxis(rows.reshape(*others, -1), -1, axis)


def _digits(x: Array) -> list[Array]:
    """Returns float32 keys with no NaN that order as `x` does, the most significant first.

    NaN is larger than any number, and the two zeros are equal.
    """
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jnp.float32) + 0.0  # which turns -0 into 0
        # Each positive number steps down to the one before, which leaves infinity free for NaN.
        bits = lax.bitcast_convert_type(x, jnp.int32)
        lowered = lax.bitcast_convert_type(bits - jnp.clip(bits, 0, 1), jnp.float32)
        return [jnp.where(x != x, jnp.inf, lowered)]
    if x.dtype.itemsize < 4:
        return [x.astype(jnp.float32)]
    return [half.astype(jnp.int32).astype(jnp.float32) for half in (x >> 16, x & 0xFFFF)]


def _rank_by(digits: Sequence[Array], k: int, longest: int) -> Array:
    """Returns the columns of the k largest, by a radix sort from the least significant digit."""
    first, *rest = digits
    if not rest:
        return rank(first, k)
    order = _rank_by(rest, first.shape[1], longest)
    return look_up(order, rank(look_up(first, order, longest), k), longest)


def _sort_rows(arrays: Sequence[Array], key_count: int, longest: int) -> list[Array]:
    if arrays[0].shape[1] > longest:
        return _sort_long_rows(arrays, key_count, longest)
    digits = [-digit for key in arrays[:key_count] for digit in _digits(key)]
    order = _rank_by(digits, arrays[0].shape[1], longest)
    return [look_up(x, order, longest) for x in arrays]


def _sort_long_rows(arrays: Sequence[Array], key_count: int, longest: int) -> list[Array]:
    """An odd-even transposition sort of blocks that are half as long as can be sorted at once."""
    rows, length = arrays[0].shape
    half = longest // 2

    def sort_pairs_of_blocks(arrays: Sequence[Array]) -> list[Array]:
        pairs = _sort_rows([x.reshape(-1, longest) for x in arrays], key_count, longest)
        return [x.reshape(rows, -1) for x in pairs]

    def two_rounds(_: Array, arrays: list[Array]) -> list[Array]:
        arrays = sort_pairs_of_blocks(arrays)
        middles = sort_pairs_of_blocks([x[:, half:-half] for x in arrays])
        return [
            jnp.concatenate([x[:, :half], middle, x[:, -half:]], axis=1)
            for x, middle in zip(arrays, middles, strict=True)
        ]

    widths = (0, 0), (0, -length % longest)
    padded = [jnp.pad(x, widths, constant_values=_last_value(x)) for x in arrays]
    done = lax.fori_loop(0, padded[0].shape[1] // longest, two_rounds, padded)
    return [x[:, :length] for x in done]


def _last_value(x: Array) -> Array:
    """Returns the value of an array's type that sorts last."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.array(jnp.nan, x.dtype)
    return jnp.array(True if x.dtype == bool else jnp.iinfo(x.dtype).max, x.dtype)


def _top_of_rows(x: Array, k: int, longest: int) -> tuple[Array, Array]:
    """Returns the k largest values of each row and their columns. Ties go to the earlier."""
    length = x.shape[1]
    take = partial(look_up, longest=longest)
    if length <= longest:
        columns = _rank_by(_digits(x), k, longest)
        return take(x, columns), columns
    if 2 * k > longest:
        keys = [-digit for digit in _digits(x)]
        positions = lax.broadcasted_iota(jnp.int32, x.shape, 1)
        *_, values, columns = _sort_rows([*keys, x, positions], len(keys), longest)
        return values[:, :k], columns[:, :k]
    # The best of all are among the best of each piece.
    candidates = []
    candidate_columns = []
    for start in range(0, length, longest):
        values, columns = _top_of_rows(
            x[:, start : start + longest], min(k, length - start), longest
        )
        candidates.append(values)
        candidate_columns.append(columns + start)
    values, chosen = _top_of_rows(jnp.concatenate(candidates, axis=1), k, longest)
    return values, take(jnp.concatenate(candidate_columns, axis=1), chosen)
