"""Reading, writing and copying refs, and a kernel's place in its grid."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.kernel.frontend import access
from ascend_xla_backend.kernel.frontend.blocks import Block, dtype_name
from ascend_xla_backend.kernel.frontend.interpreter import Context, KernelValue, rule
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref, zeros
from ascend_xla_backend.kernel.frontend.rules.conversion import cast
from ascend_xla_backend.kernel.frontend.rules.updates import adding, combining, overwriting
from ascend_xla_backend.kernel.frontend.rules.views import has_run_time_size, selected, view_of
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Kind, Op
from ascend_xla_backend.program.memory import Tensor

COPY_SEMAPHORE = "copy_semaphore"  # the name of its scratch, which nothing touches


@rule("get")
def get(context: Context, ref: Ref, *indices: Block, tree: PyTreeDef) -> Block:
    return access.load(context.builder, selected(context, ref, jax.tree.unflatten(tree, indices)))


@rule("swap")
def swap(context: Context, ref: Ref, value: Block, *indices: Block, tree: PyTreeDef) -> Block:
    selection = selected(context, ref, jax.tree.unflatten(tree, indices), writes=True)
    old = access.load(context.builder, selection)  # pruned if nothing uses it
    access.update(context.builder, selection, value, None, overwriting(context))
    return old


@rule("addupdate")
def add_update(
    context: Context, ref: Ref, value: Block, *indices: Block, tree: PyTreeDef
) -> list[Block]:
    selection = selected(context, ref, jax.tree.unflatten(tree, indices), writes=True)
    # A plain sum can stay in the Unified Buffer or join a matmul, which an atomic add cannot.
    step = adding(context) if selection.arrays else combining(context, jnp.add)
    access.update(context.builder, selection, value, None, step)
    return []


@rule("masked_load")
def masked_load(context: Context, *operands: KernelValue, args_tree: PyTreeDef, **_: Any) -> Block:
    """A masked lane is zero unless `other` is given. A row past the array's end is not read."""
    builder = context.builder
    ref, transforms, mask, other = jax.tree.unflatten(args_tree, operands)
    if all(hasattr(x, "indices") for x in transforms):
        ref = ref.cut_at_last_row()
    mask = mask and cast(context, mask, "bool")
    value = access.load(builder, selected(context, ref, transforms), mask)
    return value if mask is None else where(context, mask, value, other or zeros(value.dtype))


@rule("masked_swap")
def masked_swap(context: Context, *operands: KernelValue, args_tree: PyTreeDef, **_: Any) -> Block:
    """As in Pallas's interpreter, the result holds the new value where the mask is false."""
    builder = context.builder
    ref, transforms, value, mask = jax.tree.unflatten(args_tree, operands)
    selection = selected(context, ref, transforms, writes=True)
    mask = mask and cast(context, mask, "bool")
    old = access.load(builder, selection, mask)  # pruned if nothing uses it
    if mask is not None and not selection.arrays and ref.tensor.role == "workspace":
        # No other core sees scratch, so a masked lane may be given back its own value.
        merged = where(context, mask, value.broadcast_to(old.shape), old)
        access.update(builder, selection, merged, mask, overwriting(context), is_strict=False)
    else:
        access.update(builder, selection, value, mask, overwriting(context))
    return old if mask is None else where(context, mask, old, value)


def where(context: Context, mask: Block, chosen: Block, other: Block) -> Block:
    """`jnp.where`, with the shape and the type of `chosen`."""
    builder = context.builder
    operands = (mask, chosen, cast(context, other, chosen.dtype))
    spread = [operand.broadcast_to(chosen.shape) for operand in operands]

    def select(index: tuple[int, ...]) -> Op:
        return builder.elementwise(Kind.SELECT, *(x.tile(builder, index) for x in spread))

    return Block.build(chosen.shape, chosen.dtype, select)


@rule("broadcast_to")
def broadcast_to(context: Context, x: Block, **_: Any) -> Block:
    return x.broadcast_to(context.shape)


def between_devices(what: str) -> AscendError:
    return AscendError(
        f"{what} is a transfer between devices, and a kernel runs on one.",
        fix="Use a collective outside the kernel, under `shard_map`.",
    )


@rule("dma_start")
def copy(context: Context, *operands: KernelValue, tree: PyTreeDef, **params: Any) -> list[Block]:
    """Makes an asynchronous copy at once, which is one of the times at which it may happen."""
    builder = context.builder
    source, target, *_, device = jax.tree.unflatten(tree, operands)
    if device is not None:
        raise between_devices("`make_async_remote_copy`")
    source = _end_of_copy(context, source, writes=False)
    target = _end_of_copy(context, target, writes=True)
    # A size that is known only at run time stands for the most that its own array allows.
    common = [AxisSlice(0, min(sizes)) for sizes in zip(source.shape, target.shape, strict=True)]
    step = adding(context) if params.get("add") else overwriting(context)
    step(target.select(builder, common), source.select(builder, common).load(builder))
    return []


def _end_of_copy(context: Context, end: Any, *, writes: bool) -> Ref:
    """A size of run time may have been rounded up to a TPU's tiles, so it is cut at the edge."""
    if isinstance(end, Ref):
        return end
    view = view_of(context, end.ref, end.transforms, writes=writes)
    return view.inside(context.builder) if has_run_time_size(end.transforms) else view


@rule("dma_wait")
def wait_for_copy(context: Context, *operands: KernelValue, **params: Any) -> list[Block]:
    """A copy finishes as it starts."""
    return []


def scratch_ref(builder: Builder, aval: Shaped) -> Ref:
    """New scratch. A semaphore's is a count, which starts at zero."""
    shape = tuple(aval.shape)
    if "sem" not in str(aval.dtype):
        return Ref.scratch(shape, dtype_name(aval.dtype))
    name = COPY_SEMAPHORE if "dma" in str(aval.dtype) else "semaphore"
    counts = Ref.of(Tensor(name, "workspace", "i32", shape), "i32")
    counts.store(builder, Block.of(0, "i32"))
    return counts


@rule("program_id")
def program_id(context: Context, *, axis: int) -> Block:
    return Block.of(context.grid[axis].position, "i32")


@rule("num_programs")
def num_programs(context: Context, *, axis: int) -> Block:
    return Block.of(context.grid[axis].extent, "i32")
