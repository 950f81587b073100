"""The atomics, barriers and assembly of Triton-style kernels.

Only an add whose result is unused is atomic on the chip. For the rest, `grid.py` runs the grid in
order, so that nothing comes between the read and the write.
"""

from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend import access
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import Context, KernelValue, Results, rule
from ascend_xla_backend.kernel.frontend.refs import Ref, zeros
from ascend_xla_backend.kernel.frontend.rules.conversion import cast
from ascend_xla_backend.kernel.frontend.rules.memory import where
from ascend_xla_backend.kernel.frontend.rules.updates import Combine, adding, combining
from ascend_xla_backend.kernel.frontend.rules.views import selected

_COMBINES: dict[str, Combine] = {
    "xchg": lambda old, new: new,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}


@rule("atomic_rmw")
def read_modify_write(
    context: Context, *operands: KernelValue, args_tree: PyTreeDef, atomic_type: Enum
) -> Block:
    """The result is zero where the mask is false."""
    builder = context.builder
    ref, transforms, value, mask = jax.tree.unflatten(args_tree, operands)
    name = atomic_type.value
    step = adding(context) if name == "add" else combining(context, _COMBINES[name])
    mask = mask and cast(context, mask, "bool")
    selection = selected(context, ref, transforms, writes=True)
    old = access.update(builder, selection, cast(context, value, context.dtype), mask, step)
    return old if mask is None else where(context, mask, old, zeros(old.dtype))


@rule("atomic_cas")
def compare_and_swap(context: Context, ref: Ref, expected: Block, value: Block) -> Block:
    builder = context.builder
    old = ref.load(builder)
    [new] = context.trace(lambda a, b, new: jnp.where(a == b, new, a), old, expected, value)
    ref.store(builder, new)
    return old


@rule("debug_barrier", "debug_barrier_p")
def barrier(context: Context) -> list[Block]:
    """One core runs a whole grid step, and the compiler orders its accesses already."""
    return []


@rule("elementwise_inline_asm", "elementwise_inline_asm_p")
def inline_assembly(context: Context, *operands: Block, asm: str, **_: Any) -> Results:
    if asm.startswith("tanh.approx."):  # which is how `approx_tanh` is written
        return context.call(lambda x: [jnp.tanh(x)], *operands)
    raise AscendError(
        "inline assembly is written for NVIDIA's GPUs.", fix="Write it with `jax.numpy`."
    )
