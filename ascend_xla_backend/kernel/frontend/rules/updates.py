"""The steps that change a view in place, given an operand of its shape."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from ascend_xla_backend.kernel.frontend.access import Step
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import Context
from ascend_xla_backend.kernel.frontend.refs import ATOMIC_ADD_TYPES, Ref

Combine = Callable[[Array, Array], Array]  # of the old value and the operand


def overwriting(context: Context) -> Step:
    return lambda view, operand: view.store(context.builder, operand)


def combining(context: Context, combine: Combine) -> Step:
    """A step that reads, combines and writes. It returns the old values."""

    def step(view: Ref, operand: Block) -> Block:
        old = view.load(context.builder)
        [new] = context.trace(combine, old, operand)
        view.store(context.builder, new)
        return old

    return step


def adding(context: Context) -> Step:
    """A step that adds, with the chip's atomic add if it can. It returns the old values."""

    def step(view: Ref, operand: Block) -> Block | None:
        if view.dtype not in ATOMIC_ADD_TYPES:
            return combining(context, jnp.add)(view, operand)
        old = view.load(context.builder)  # pruned if nothing uses it
        view.store(context.builder, operand, adds=True)
        return old

    return step
