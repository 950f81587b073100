"""Prepares the activations that a matrix multiplies: rounded to a float type, or W8A8's int8.

This is elementwise work and row reductions in plain JAX, so that a compiler can fuse it with what
produced the activations, and share it among the matrices that read them.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array
from jax.typing import DTypeLike

from ling_jax.kernels.weight import InputQuantisation, Weight

SMALLEST_RANGE = 1e-30  # so that a row of zeros has a scale. The native kernels have the same


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Rows:
    """Rows [..., in] that stand for `(values - zero_point) * scale`. Those two are [..., 1]."""

    values: Array
    scale: Array
    zero_point: Array | None = None


Operand = Array | Int8Rows


def as_operand(x: Array, weight: Weight, dtype: DTypeLike, experts: Array | None = None) -> Operand:
    """Returns x [..., in] as one rank's matrix multiplies it.

    For a stack with static scales, x is [tiles, rows, in], and `experts` gives each tile's expert.
    """
    if weight.format != "w8a8":
        return x.astype(dtype)
    inputs = weight.inputs
    if inputs.scale is None:
        return _quantise_by_token(x, inputs)
    static = inputs.scale, inputs.zero_point
    if experts is not None:
        static = jax.tree.map(lambda each: each[experts], static)
    return _quantise(x, *static)


def shares_operand(first: Weight, second: Weight) -> bool:
    """Returns whether `as_operand` gives the same for two matrices, whatever their values."""
    if "w8a8" not in (first.format, second.format):
        return True
    is_dynamic = first.inputs.scale is None and second.inputs.scale is None
    is_alike = (first.inputs.row_sums is None) == (second.inputs.row_sums is None)
    return first.format == second.format and is_dynamic and is_alike


def quantise_blocks(x: Array, weight: Weight) -> Int8Rows:
    """Quantises x [tokens, in] as [tokens, blocks, block], each as the rank that holds it would."""
    blocks = rearrange(x, "t (block i) -> t block i", i=weight.block[1])
    inputs = weight.inputs
    if inputs.scale is None:
        return _quantise_by_token(blocks, inputs)
    static = jax.tree.map(lambda copies: copies[0, :, None], (inputs.scale, inputs.zero_point))
    return _quantise(blocks, *static)


def _quantise_by_token(x: Array, inputs: InputQuantisation) -> Int8Rows:
    x = x.astype(jnp.float32)
    if inputs.row_sums is None:
        largest = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), SMALLEST_RANGE)
        return Int8Rows(jnp.round(x * (127 / largest)).astype(jnp.int8), largest * (1 / 127))
    lowest = jnp.minimum(x.min(-1, keepdims=True), 0)
    highest = jnp.maximum(x.max(-1, keepdims=True), SMALLEST_RANGE)
    scale = (highest - lowest) * (1 / 255)
    zero_point = -128 - jnp.round(lowest / scale)
    return _quantise(x, scale, zero_point.astype(jnp.int32))


def _quantise(x: Array, scale: Array, zero_point: Array | None) -> Int8Rows:
    by_row = *x.shape[:-1], 1
    steps = jnp.round(x.astype(jnp.float32) * (1 / scale))
    if zero_point is not None:
        steps += zero_point.astype(jnp.float32)
        zero_point = jnp.broadcast_to(zero_point, by_row)
    values = jnp.clip(steps, -128, 127).astype(jnp.int8)
    return Int8Rows(values, jnp.broadcast_to(scale, by_row), zero_point)
