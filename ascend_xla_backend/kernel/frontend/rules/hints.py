"""Primitives that compute nothing: hints, labels and questions that are meant for other tools."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import (
    Context,
    KernelValue,
    Results,
    decomposition,
    rule,
)


@rule(
    *"copy device_put max_contiguous multiple_of name optimization_barrier".split(),
    *"pvary reshard stop_gradient".split(),
)
def identity(context: Context, *operands: Block, **_: Any) -> Results:
    return list(operands) if context.equation.primitive.multiple_results else operands[0]


@rule("add_dependency", "dce_sink", "delay", "trace_start", "trace_stop")
def nothing(context: Context, *operands: KernelValue, **_: Any) -> list[Block]:
    return []


@rule("check")
def check(context: Context, *operands: KernelValue, debug: bool, **_: Any) -> list[Block]:
    """As on a TPU, `pl.debug_check` does nothing while such checks are off."""
    if not debug or pl.enable_debug_checks.value:
        raise AscendError(
            "the backend cannot stop a kernel on a failed check.",
            fix="Write the condition to an output, or show it with `pl.debug_print`.",
        )
    return []


@decomposition("empty2")
def empty(*, dtype: DTypeLike, **_: Any) -> Array:
    return jnp.zeros((), dtype)


@rule("platform_index")
def platform_index(context: Context, *, platforms: Sequence[Sequence[str] | None]) -> Block:
    """`lax.platform_dependent` takes its default branch, since JAX has no name for this chip."""
    if None not in platforms:
        raise AscendError("no branch is for Ascend.", fix="Give `platform_dependent` a `default`.")
    return Block.of(platforms.index(None), "i32")
