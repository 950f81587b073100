"""How the first release decomposed what is now done otherwise.

A schedule has an entry for each kernel and each of its axes. One that was stored then can be
used only with the kernels that it was made for.
"""

from functools import reduce
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Params

FEW_TAPS = 128  # of a window, each of which had a copy of the code
MAX_SEARCHED = 2**28  # elements that a gather compares


def gather(x: Array, indices: Array, *, params: Params) -> Array:
    """Compares each index with every position."""
    numbers = params["dimension_numbers"]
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
