"""Decomposes `lax.ragged_dot` into a matmul for each tile of each group's rows.

The count of tiles depends on the groups' sizes. There is room for the most that there can be, and
those that are spare are skipped.
"""

from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.frontend.indexed import stored_p
from ascend_xla_backend.jax_types import Params

# Stores its first operand as far as its second, which falls once from true to false, holds.
prefix_p = Primitive("ascend_prefix")
prefix_p.def_abstract_eval(lambda x, is_needed: ShapedArray(x.shape, x.dtype))


class _Tiles(NamedTuple):
    """Runs of `height` rows, each of which serves one group."""

    height: int
    starts: Array  # [groups] the first row of each
    ends: Array
    firsts: Array  # [groups] the first tile of each
    group: Array  # [tiles]
    begin: Array  # [tiles] the first row that it serves
    top: Array  # [tiles] the first row that it holds, which is less at the array's end
    used: Array  # how many tiles


def _tiles(sizes: Array, rows: int) -> _Tiles:
    """Cuts up the groups of `sizes` [batch, groups], where each batch has so many rows."""
    batch, groups = sizes.shape
    ends = jnp.minimum(jnp.cumsum(sizes, 1, np.int32), rows)
    starts = jnp.minimum(jnp.cumsum(sizes, 1, np.int32) - sizes, rows)
    offsets = lax.broadcasted_iota(np.int32, sizes.shape, 0) * rows
    starts, ends = ((x + offsets).reshape(-1) for x in (starts, ends))
    height = min(int(np.clip(2 ** np.ceil(np.log2(rows / groups)), 16, 256)), rows)
    most = batch * ((rows + min(groups, rows) * (height - 1)) // height)
    each = lax.div(ends - starts + (height - 1), height)
    lasts = jnp.cumsum(each)
    tile = lax.iota(np.int32, most)
    group = _group_of(tile, lasts)
    begin = _take(starts - (lasts - each) * height, group) + tile * height
    top = jnp.minimum(begin, batch * rows - height)
    # Once they are stored, the cube can read them, and needs no vector core beside it.
    group, top, used = (stored_p.bind(x) for x in (group, top, each.sum()))
    return _Tiles(height, starts, ends, lasts - each, group, begin, top, used)


def _group_of(positions: Array, ends: Array) -> Array:
    return jnp.minimum((ends <= positions[:, None]).sum(1, np.int32), len(ends) - 1)


def _take(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, 0, mode="clip")


def _rows_of(x: Array, tiles: _Tiles) -> Array:
    """Returns [tiles, height, columns] from [rows, columns]."""
    numbers = lax.GatherDimensionNumbers((1, 2), (), (0,))
    return lax.gather(x, tiles.top[:, None], numbers, (tiles.height, x.shape[1]), mode="clip")


def _by_rows(x: Array, matrices: Array, tiles: _Tiles, dtype: np.dtype) -> Array:
    """Multiplies each group of x [rows, depth] by its own of `matrices` [groups, depth, width]."""
    factors = _rows_of(x, tiles), _take(matrices, tiles.group)
    products = jnp.einsum("trk,tkn->trn", *factors, preferred_element_type=dtype)
    is_needed = lax.broadcasted_iota(np.int32, products.shape, 0) < jnp.maximum(tiles.used, 1)
    products = prefix_p.bind(products, is_needed).reshape(-1, products.shape[2])
    row = lax.iota(np.int32, len(x))
    group = _group_of(row, tiles.ends)
    offset = row - _take(tiles.starts, group)
    is_real = (offset >= 0) & (row < _take(tiles.ends, group))
    number = lax.div(offset, tiles.height)
    top = jnp.minimum(row - offset + number * tiles.height, len(x) - tiles.height)
    place = (_take(tiles.firsts, group) + number) * tiles.height + row - top
    place = jnp.where(is_real, place, -1)
    return jnp.where(place[:, None] >= 0, _take(products, place), 0)


def _over_rows(x: Array, y: Array, tiles: _Tiles, dtype: np.dtype) -> Array:
    """Returns each group's sum of the outer products of its rows of `x` and `y`."""
    row = tiles.top[:, None] + lax.iota(np.int32, tiles.height)
    is_own = (row >= tiles.begin[:, None]) & (row < _take(tiles.ends, tiles.group)[:, None])
    left, right = (jnp.where(is_own[..., None], _rows_of(each, tiles), 0) for each in (x, y))
    wide = np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32
    products = jnp.einsum("trk,trn->tkn", left, right, preferred_element_type=wide)
    groups = len(tiles.ends)
    group = jnp.where(lax.iota(np.int32, len(row)) < tiles.used, tiles.group, groups)
    return jax.ops.segment_sum(products, group, groups).astype(dtype)


def ragged_dot(
    a: Array, b: Array, sizes: Array, *, result: jax.ShapeDtypeStruct, params: Params
) -> Array:
    numbers = params["ragged_dot_dimension_numbers"]
    (a_summed, b_summed), (a_batch, b_batch) = numbers.dot_dimension_numbers
    [ragged] = numbers.lhs_ragged_dimensions
    if ragged in a_batch:
        return lax.dot_general(a, b, numbers.dot_dimension_numbers, None, result.dtype)
    a_free = [d for d in range(a.ndim) if d not in (*a_summed, *a_batch)]
    b_groups = numbers.rhs_group_dimensions
    b_free = [d for d in range(b.ndim) if d not in (*b_summed, *b_batch, *b_groups)]
    if params["group_offset"] is not None or len(a_summed if ragged in a_summed else a_free) > 1:
        raise AscendError(
            "it takes no `group_offset`, and only one dimension of the ragged one's kind.",
            fix="Slice or reshape the operands first.",
        )
    batch = [a.shape[d] for d in a_batch]
    groups = sizes.shape[-1]
    sizes = jnp.broadcast_to(sizes.astype(np.int32), (*batch, groups)).reshape(-1, groups)
    tiles = _tiles(sizes, a.shape[ragged])
    rows = prod(batch) * a.shape[ragged]
    width = prod(b.shape[d] for d in b_free)
    if ragged in a_summed:
        x = a.transpose(*a_batch, ragged, *a_free).reshape(rows, -1)
        y = b.transpose(*b_batch, *b_summed, *b_free).reshape(rows, width)
        sums = _over_rows(x, y, tiles, result.dtype)
        return sums.reshape(prod(batch), groups, -1, width).swapaxes(0, 1).reshape(result.shape)
    x = a.transpose(*a_batch, ragged, *a_summed).reshape(rows, -1)
    matrices = b.transpose(*b_batch, *b_groups, *b_summed, *b_free).reshape(sizes.size, -1, width)
    return _by_rows(x, matrices, tiles, result.dtype).reshape(result.shape)
