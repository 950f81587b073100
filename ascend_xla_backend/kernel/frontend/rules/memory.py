"""Reading, writing and copying refs, and a kernel's place in its grid."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.tree_util import PyTreeDef

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.kernel.frontend.blocks import Block, dtype_name
from ascend_xla_backend.kernel.frontend.interpreter import Context, KernelValue, rule
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref
from ascend_xla_backend.kernel.frontend.rules.conversion import cast
from ascend_xla_backend.kernel.frontend.rules.gather import gather_by_arrays
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Kind, Op
from ascend_xla_backend.program.scalars import Index


def _selection(builder: Builder, index: pl.Slice | Block | int, size: int) -> Index | AxisSlice:
    def position(index: Block | Array | int) -> Index:
        if isinstance(index, Block) and index.shape:
            raise AscendError("only a plain read can index a ref by an array.", fix="Use a loop.")
        return index.index(builder) if isinstance(index, Block) else int(index)

    if not isinstance(index, pl.Slice):
        return builder.from_either_end(position(index), size)
    if isinstance(index.size, Block):
        return AxisSlice(position(index.start), size, index.stride, position(index.size))
    return AxisSlice(position(index.start), int(index.size), index.stride)


def _view(builder: Builder, ref: Ref, transforms: Sequence[Any]) -> Ref:
    for transform in transforms:
        kind = type(transform).__name__
        if kind == "NDIndexer":
            pairs = zip(transform.indices, ref.shape, strict=True)
            ref = ref.select(builder, [_selection(builder, index, size) for index, size in pairs])
        elif kind == "ReshapeTransform":
            ref = ref.reshape(transform.shape)
        elif kind == "TransposeTransform":
            ref = ref.permute(transform.permutation)
        else:
            raise AscendError(
                f"a ref cannot take a {kind}.", fix="Load it, then transform the array."
            )
    return ref


def _read(builder: Builder, ref: Ref, transforms: Sequence[Any], shape: tuple[int, ...]) -> Block:
    indices = getattr(transforms[-1], "indices", ()) if transforms else ()
    if not any(isinstance(index, Block) and index.shape for index in indices):
        return _view(builder, ref, transforms).load(builder)
    ref = _view(builder, ref, transforms[:-1])
    selections = [
        index if isinstance(index, Block) else _selection(builder, index, size)
        for index, size in zip(indices, ref.shape, strict=True)
    ]
    return gather_by_arrays(builder, ref, selections, shape)


@rule("get")
def get(context: Context, ref: Ref, *indices: Block, tree: PyTreeDef) -> Block:
    return _read(context.builder, ref, jax.tree.unflatten(tree, indices), context.shape)


@rule("swap")
def swap(context: Context, ref: Ref, value: Block, *indices: Block, tree: PyTreeDef) -> Block:
    view = _view(context.builder, ref, jax.tree.unflatten(tree, indices))
    old = view.load(context.builder)  # pruned if nothing uses it
    view.store(context.builder, value)
    return old


@rule("addupdate")
def add_update(
    context: Context, ref: Ref, value: Block, *indices: Block, tree: PyTreeDef
) -> list[Block]:
    view = _view(context.builder, ref, jax.tree.unflatten(tree, indices))
    total = _combine(context.builder, Kind.ADD, view.shape, value, view.load(context.builder))
    view.store(context.builder, total)
    return []


@rule("masked_load")
def masked_load(context: Context, *operands: KernelValue, args_tree: PyTreeDef, **_: Any) -> Block:
    ref, transforms, mask, other = jax.tree.unflatten(args_tree, operands)
    value = _read(context.builder, ref, transforms, context.shape)
    if mask is None or other is None:
        return value
    return _where(context, mask, value, other)


@rule("masked_swap")
def masked_swap(context: Context, *operands: KernelValue, args_tree: PyTreeDef, **_: Any) -> Block:
    """As in Pallas's interpreter, the result holds the new value where the mask is false."""
    builder = context.builder
    ref, transforms, value, mask = jax.tree.unflatten(args_tree, operands)
    view = _view(builder, ref, transforms)
    old = view.load(builder)
    if mask is None:
        view.store(builder, value)
        return old
    view.store(builder, _where(context, mask, value, old))
    return _where(context, mask, old, value)


def _where(context: Context, mask: Block, chosen: Block, other: Block) -> Block:
    """`jnp.where`, with the shape and the type of `chosen`."""
    mask = cast(context, mask, "bool")
    other = cast(context, other, chosen.dtype)
    return _combine(context.builder, Kind.SELECT, chosen.shape, mask, chosen, other)


def _combine(builder: Builder, kind: Kind, shape: tuple[int, ...], *operands: Block) -> Block:
    """An elementwise operation on operands that are first broadcast to `shape`."""
    spread = [operand.broadcast_to(shape) for operand in operands]

    def combined(index: tuple[int, ...]) -> Op:
        return builder.elementwise(kind, *(x.tile(builder, index) for x in spread))

    return Block.build(shape, operands[-1].dtype, combined)


@rule("dma_start")
def copy(context: Context, *operands: KernelValue, tree: PyTreeDef, **params: Any) -> list[Block]:
    """Makes an asynchronous copy at once, which is one of the times at which it may happen."""
    builder = context.builder
    source, target, *_, device = jax.tree.unflatten(tree, operands)
    if device is not None or params.get("add"):
        raise AscendError("only plain copies within one device are supported.")
    source, target = (
        x if isinstance(x, Ref) else _view(builder, x.ref, x.transforms) for x in (source, target)
    )
    # A size that is known only at run time stands for the most that its own array allows.
    common = [AxisSlice(0, min(sizes)) for sizes in zip(source.shape, target.shape, strict=True)]
    target.select(builder, common).store(builder, source.select(builder, common).load(builder))
    return []


@rule("dma_wait", "trace_start", "trace_stop", "delay", "add_dependency")
def nothing(context: Context, *operands: KernelValue, **params: Any) -> list[Block]:
    return []


@rule("debug_print", "debug_callback")
def debug_print(context: Context, *operands: KernelValue, **params: Any) -> list[Block]:
    message = "the Ascend backend prints nothing. Write the value to an output to see it."
    warnings.warn(f"{context.builder.source}: {message}", stacklevel=1)
    return []


def scratch_ref(aval: Shaped) -> Ref:
    """New scratch. A semaphore gets some too, but copies finish at once and never touch it."""
    is_semaphore = "sem" in str(aval.dtype)
    return Ref.scratch(tuple(aval.shape), "i32" if is_semaphore else dtype_name(aval.dtype))


@rule("program_id")
def program_id(context: Context, *, axis: int) -> Block:
    return Block.of(context.grid[axis].position, "i32")


@rule("num_programs")
def num_programs(context: Context, *, axis: int) -> Block:
    return Block.of(context.grid[axis].extent, "i32")
