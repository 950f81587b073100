"""Semaphores on one device, and the refusal of whatever needs two.

One core runs a whole grid step in order, so a semaphore is only a counter in scratch.
"""

from typing import Any

import jax
from jax.tree_util import PyTreeDef

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import Context, KernelValue, rule
from ascend_xla_backend.kernel.frontend.refs import Ref
from ascend_xla_backend.kernel.frontend.rules.memory import COPY_SEMAPHORE, between_devices
from ascend_xla_backend.kernel.frontend.rules.views import Transforms, view_of
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.program.scalars import Index


def _counter(context: Context, semaphore: Ref, transforms: Transforms) -> Ref:
    if semaphore.tensor.name == COPY_SEMAPHORE:
        raise AscendError(
            "a copy finishes as it starts, so its semaphore keeps no count.",
            fix="Call the copy's `wait`, or use `SemaphoreType.REGULAR`.",
        )
    return view_of(context, semaphore, transforms)


def _add(builder: Builder, counter: Ref, amount: Index) -> None:
    count = counter.load(builder).index(builder)
    counter.store(builder, Block.of(count + amount, "i32"))


@rule("semaphore_read")
def read(context: Context, *operands: KernelValue, args_tree: PyTreeDef) -> Block:
    return _counter(context, *jax.tree.unflatten(args_tree, operands)).load(context.builder)


@rule("semaphore_signal")
def signal(context: Context, *operands: KernelValue, args_tree: PyTreeDef, **_: Any) -> list[Block]:
    semaphore, transforms, amount, device, core = jax.tree.unflatten(args_tree, operands)
    if device is not None or core is not None:
        raise between_devices("`semaphore_signal` with a `device_id` or a `core_index`")
    _add(context.builder, _counter(context, semaphore, transforms), amount.index(context.builder))
    return []


@rule("semaphore_wait")
def wait(context: Context, *operands: KernelValue, args_tree: PyTreeDef, **_: Any) -> list[Block]:
    """Nothing else can signal, so as in Pallas's interpreter, it does not block."""
    builder = context.builder
    semaphore, transforms, amount, decrements = jax.tree.unflatten(args_tree, operands)
    taken = builder.product(amount.index(builder), decrements.index(builder))
    _add(builder, _counter(context, semaphore, transforms), taken * -1)
    return []


@rule(
    *"get_barrier_semaphore axis_index psum psum_invariant pmax pmin ppermute all_gather".split(),
    *"all_gather_invariant all_to_all ragged_all_to_all reduce_scatter".split(),
)
def collective(context: Context, *operands: KernelValue, **_: Any) -> Block:
    raise between_devices(f"`{context.equation.primitive.name}` over a mesh of devices")
