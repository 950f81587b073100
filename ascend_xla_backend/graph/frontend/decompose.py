"""Decomposes primitives that the graph lacks into JAX functions of those that it has."""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.frontend import indexed, long_axes, ragged, released, windows
from ascend_xla_backend.graph.frontend.ranges import Ranges
from ascend_xla_backend.graph.ir.nodes import (
    ConstantNode,
    ControlNode,
    DotNumbers,
    InputNode,
    Node,
    ScatterNode,
    without_views,
)
from ascend_xla_backend.jax_types import Function, Params, Shaped
from ascend_xla_backend.kernel.frontend.blocks import bits_of, dtype_name
from ascend_xla_backend.kernel.frontend.rules import random, selection, shapes, sorting

CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")

# These are decomposed as they are inside a kernel.
_AS_IN_KERNELS: dict[str, Function] = {
    "approx_top_k": sorting.exact_top_k,
    "argmax": selection.argmax,
    "argmin": selection.argmin,
    "iota_2x32_shape": random.flat_positions,
    "pad": shapes.pad,
    "random_bits": random.random_bits,
    "random_fold_in": random.fold_in,
    "random_seed": random.seed,
    "random_split": random.split,
    "reduce": selection.reduce_by_halves,
    "split": shapes.split,
    "stack": shapes.stack,
    "tile": shapes.tile,
    "unstack": shapes.unstack,
}


def decomposition_of(
    equation: JaxprEqn,
    operands: Sequence[Node],
    types: Sequence[Shaped],
    ranges: Ranges,
    as_released: bool,
) -> Function | None:
    """Returns the function of its operands that an equation is, or None if the graph has it."""
    name = equation.primitive.name
    params = equation.params
    if name in _AS_IN_KERNELS:
        return partial(_AS_IN_KERNELS[name], **params)
    if not (operands and types):
        return None
    x = operands[0]
    result = jax.ShapeDtypeStruct(types[0].shape, types[0].dtype)
    few = released.FEW_TAPS if as_released else windows.FEW_TAPS
    in_place = isinstance(without_views(x), InputNode | ScatterNode | ControlNode)
    match name:
        case "conv_general_dilated":
            return partial(windows.convolve, dtype=result.dtype, few=few, params=params)
        case "reduce_window_max" | "reduce_window_min" | "reduce_window_sum":
            return partial(windows.pool, name=name.rpartition("_")[2], few=few, params=params)
        case "select_and_scatter_add":
            return partial(windows.pool_gradient, params=params)
        case "select_and_gather_add":
            return partial(windows.pool_tangent, params=params)
        case "triangular_solve":
            return partial(solve_triangular, params=params)
        case "reduce_xor":
            return lambda x: lax.reduce(
                x, np.zeros((), x.dtype), lambda a, b: a ^ b, params["axes"]
            )
        case "ragged_dot_general":
            return partial(ragged.ragged_dot, result=result, params=params)
        case _ if name in CUMULATIVE and x.shape[params["axis"]] > long_axes.MAX_CUMULATED:
            return partial(long_axes.cumulate, name=name, **params)
        case "gather" if as_released:
            return partial(released.gather, params=params)
        case _ if as_released:
            return None
        case "sort" if x.shape[params["dimension"]] > long_axes.MAX_SORTED:
            return partial(long_axes.sort, axis=params["dimension"], keys=params["num_keys"])
        case "top_k" if x.shape[params.get("axis", -1)] > long_axes.MAX_SORTED:
            return partial(long_axes.top_k, axis=params.get("axis", -1), k=params["k"])
        case "rev":
            return partial(long_axes.reverse, **params)
        case "gather":
            return partial(indexed.gather, shape=result.shape, params=params)
        case "dynamic_slice" if known_starts(operands, result.shape) is None:
            return partial(indexed.dynamic_slice, shape=result.shape)
        case "dynamic_update_slice":
            return partial(indexed.dynamic_update_slice, in_place=in_place)
        case "scatter" if params["update_jaxpr"] is not None:
            raise AscendError("`.at[].apply` is not supported.", fix="Gather, apply and set.")
        case _ if name in indexed.SCATTERS:
            is_unique = params["unique_indices"] or _are_apart(operands, params, ranges)
            params = {**params, "unique_indices": is_unique}
            return partial(indexed.scatter, name=name, in_place=in_place, params=params)
    return None


def _are_apart(operands: Sequence[Node], params: Params, ranges: Ranges) -> bool:
    """Whether a scatter's indices are a permutation, and each updates one element."""
    _, indices, updates = operands
    if params["mode"] == lax.GatherScatterMode.CLIP:
        return False
    return (
        indices.size == updates.size and indices.shape[-1] == 1 and ranges.is_permutation(indices)
    )


def known_starts(operands: Sequence[Node], shape: Sequence[int]) -> list[int] | None:
    """Returns a dynamic slice's starts, if they are constants."""
    x, *starts = operands
    known = []
    for start, spare in zip(starts, np.subtract(x.shape, shape), strict=True):
        if spare and not isinstance(start, ConstantNode):
            return None
        known.append(int(np.clip(start.value, 0, spare)) if isinstance(start, ConstantNode) else 0)
    return known


def run_every_branch(
    which: Array, *operands: Array, branches: Sequence[ClosedJaxpr]
) -> list[Array]:
    """Decomposes `cond` into a select."""
    results = [jaxpr_as_fun(branch)(*operands) for branch in branches]
    return [lax.select_n(which, *choices) for choices in zip(*results, strict=True)]


def solve_triangular(a: Array, b: Array, *, params: Params) -> Array:
    """Multiplies by the inverse, which each round finds for diagonal blocks of twice the size."""
    is_lower = params["lower"] != params["transpose_a"]
    a = a.swapaxes(-1, -2) if params["transpose_a"] else a
    row, column = (lax.broadcasted_iota(np.int32, a.shape, a.ndim - n) for n in (2, 1))
    later, earlier = (row, column) if is_lower else (column, row)
    inverse = jnp.where(row == column, 1 if params["unit_diagonal"] else 1 / a, jnp.zeros_like(a))
    for level in range((a.shape[-1] - 1).bit_length()):
        joins = (later > earlier) & ((row ^ column) >> level == 1)
        inverse = indexed.stored_p.bind(inverse - inverse @ jnp.where(joins, a, 0) @ inverse)
    return inverse @ b if params["left_side"] else b @ inverse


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
