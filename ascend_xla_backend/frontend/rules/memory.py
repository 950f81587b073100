"""Reading and writing refs, and a kernel's place in its grid."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.frontend.blocks import Block, dtype_name
from ascend_xla_backend.frontend.interpreter import Context, rule
from ascend_xla_backend.frontend.refs import Ref, Span
from ascend_xla_backend.ir.builder import Builder
from ascend_xla_backend.ir.scalars import Index
from ascend_xla_backend.ir.tiles import Op


def _view(builder: Builder, ref: Ref, transforms: Sequence[Any]) -> Ref:
    def position(index: Any) -> Index:
        if not isinstance(index, Block):
            return int(index)
        if index.shape:
            raise AscendError("a ref cannot be indexed by an array. Read one row at a time.")
        return index.index(builder)

    def selection(index: Any) -> Index | Span:
        if not isinstance(index, pl.Slice):
            return position(index)
        if isinstance(index.size, Block):
            raise AscendError("a slice's size must be known when the kernel is compiled.")
        return Span(position(index.start), int(index.size), index.stride)

    for transform in transforms:
        if not hasattr(transform, "indices"):
            name = type(transform).__name__
            raise AscendError(f"a ref cannot take a {name}. Load it, then transform the array.")
        ref = ref.select(builder, [selection(index) for index in transform.indices])
    return ref


@rule("get")
def get(context: Context, ref: Ref, *indices: Block, tree: Any) -> Block:
    return _view(context.builder, ref, jax.tree.unflatten(tree, indices)).load(context.builder)


@rule("swap")
def swap(context: Context, ref: Ref, value: Block, *indices: Block, tree: Any) -> Block:
    view = _view(context.builder, ref, jax.tree.unflatten(tree, indices))
    old = view.load(context.builder)  # pruned if nothing uses it
    view.store(context.builder, value)
    return old


@rule("addupdate")
def add_update(context: Context, ref: Ref, value: Block, *indices: Block, tree: Any) -> list[Block]:
    builder = context.builder
    view = _view(builder, ref, jax.tree.unflatten(tree, indices))
    old = view.load(builder)

    def total(index: tuple[int, ...]) -> Op:
        return builder.elementwise("add", value.operand(builder, index), old.tile(builder, index))

    view.store(builder, Block.build(old.shape, old.dtype, total))
    return []


def scratch_ref(aval: Any) -> Ref:
    return Ref.scratch(tuple(aval.shape), dtype_name(aval.dtype))


@rule("program_id")
def program_id(context: Context, *, axis: int) -> Block:
    return Block.of(context.grid[axis][0], "i32")


@rule("num_programs")
def num_programs(context: Context, *, axis: int) -> Block:
    return Block.of(context.grid[axis][1], "i32")
