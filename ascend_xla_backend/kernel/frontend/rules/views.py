"""What a ref's transforms, such as indexing and reshaping, select from it."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.access import Selection
from ascend_xla_backend.kernel.frontend.blocks import JAX_TYPES, Block, bits_of, dtype_name
from ascend_xla_backend.kernel.frontend.interpreter import Context
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref
from ascend_xla_backend.kernel.frontend.rules.conversion import cast
from ascend_xla_backend.program.scalars import Index

Transforms = Sequence[Any]  # JAX exports none of their classes


def selected(
    context: Context, ref: Ref, transforms: Transforms, *, writes: bool = False
) -> Selection:
    """The elements that `transforms` select. The last of them may index by arrays."""
    builder = context.builder
    transforms = [x for x in transforms if not _selects_everything(x)]
    indices = getattr(transforms[-1], "indices", ()) if transforms else ()
    if not any(map(_is_array, indices)):
        return Selection(view_of(context, ref, transforms, writes=writes))
    ref = view_of(context, ref, transforms[:-1], writes=writes)
    return Selection.of(builder, ref, [
        _slice(context, x, size) if isinstance(x, pl.Slice) else _index_block(context, x)
        for x, size in zip(indices, ref.shape, strict=True)
    ])  # fmt: skip


def view_of(context: Context, ref: Ref, transforms: Transforms, *, writes: bool = False) -> Ref:
    """The strided view that `transforms` select."""
    builder = context.builder
    for place, transform in enumerate(transforms):
        kind = type(transform).__name__
        if kind == "NDIndexer":
            pairs = zip(transform.indices, ref.shape, strict=True)
            ref = ref.select(builder, [_index(context, index, size) for index, size in pairs])
        elif kind == "ReshapeTransform":
            ref = ref.reshape(transform.shape)
        elif kind == "TransposeTransform":
            ref = ref.permute(transform.permutation)
        elif kind == "BitcastTransform":
            dtype = dtype_name(np.dtype(transform.dtype))
            if bits_of(dtype) == bits_of(ref.dtype):
                ref = ref.retyped(dtype)
            elif writes:
                raise AscendError(
                    "a ref that is bitcast to another width can only be read.",
                    fix="Apply `pltpu.bitcast` to the value, and store that.",
                )
            else:
                return _repacked(context, ref, dtype, transforms[place + 1 :])
        else:
            raise AscendError(
                f"a ref cannot take a {kind}.", fix="Load it, then transform the array."
            )
    return ref


def _repacked(context: Context, ref: Ref, dtype: str, transforms: Transforms) -> Ref:
    """A copy of `ref.bitcast(dtype)`, transformed. As on a TPU, adjacent rows share a word."""
    builder = context.builder
    bits = bits_of(ref.dtype)
    if bits_of(dtype) < bits:
        [narrow] = context.trace(lambda x: pltpu.bitcast(x, JAX_TYPES[dtype]), ref.load(builder))
        return view_of(context, Ref.holding(builder, narrow), transforms)

    def join(*parts: Array) -> Array:
        shifted = (x.astype(f"uint{bits_of(dtype)}") << bits * n for n, x in enumerate(parts))
        return lax.bitcast_convert_type(reduce(jnp.bitwise_or, shifted), JAX_TYPES[dtype])

    if any(type(x).__name__ == "BitcastTransform" for x in transforms):
        return view_of(context, _repacked(context, ref, dtype, ()), transforms)
    # Each part of a word is in a strided view of its own, so only what is selected is read.
    count = bits_of(dtype) // bits
    unsigned = ref.retyped(f"u{bits}")
    *leading, rows, _ = ref.shape
    whole = [AxisSlice(0, size) for size in leading]
    parts = []
    for first in range(count):
        part = unsigned.select(builder, [*whole, AxisSlice(first, rows // count, count)])
        parts.append(view_of(context, part, transforms).load(builder))
    [words] = context.trace(join, *parts)
    return Ref.holding(builder, words)


def has_run_time_size(transforms: Transforms) -> bool:
    indices = (index for x in transforms for index in getattr(x, "indices", ()))
    return any(isinstance(x, pl.Slice) and isinstance(x.size, Block) for x in indices)


def _selects_everything(transform: Any) -> bool:
    return type(transform).__name__ == "NDIndexer" and all(
        isinstance(x, pl.Slice) and (x.start, x.size, x.stride) == (0, size, 1)
        for x, size in zip(transform.indices, transform.shape, strict=True)
    )


def _is_array(index: object) -> bool:
    return isinstance(index, Block | Ref) and bool(index.shape)


def _index_block(context: Context, index: Block | Ref | Array | int) -> Block:
    if isinstance(index, Ref):
        index = index.load(context.builder)
    return cast(context, index, "i32") if isinstance(index, Block) else Block.of(int(index), "i32")


def _position(context: Context, index: Block | Array | int) -> Index:
    if _is_array(index):
        raise AscendError(
            "an array can index a ref only in a load or a store, as its last index.",
            fix="Put all the indices in one pair of brackets, or use a loop.",
        )
    return _index_block(context, index).index(context.builder)


def _slice(context: Context, index: pl.Slice, size: int) -> AxisSlice:
    start = _position(context, index.start)
    if isinstance(index.size, Block):
        return AxisSlice(start, size, index.stride, _position(context, index.size))
    return AxisSlice(start, int(index.size), index.stride)


def _index(context: Context, index: pl.Slice | Block | int, size: int) -> Index | AxisSlice:
    if isinstance(index, pl.Slice):
        return _slice(context, index, size)
    return context.builder.from_either_end(_position(context, index), size)
