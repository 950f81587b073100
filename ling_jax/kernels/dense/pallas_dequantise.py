"""Dequantises a block of a matrix inside a Pallas kernel, for the formats of weights alone."""

import math
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.weight import Format, Weight, decode_scales, values_in_element

# The rows and inputs of a piece. Ascend's fits its Unified Buffer, and a TPU's is whole tiles.
ASCEND_PIECE = 8, 1024
TPU_PIECE = 32, 1024
WORD_BYTES = 4


def dequantise_block(values_ref: Ref, weight: Weight, first_row: Array, backend: Backend) -> None:
    """Fills `values_ref` [rows, in] from a block that starts at `first_row` of its matrix.

    Scales that belong to single rows are given for the block, and those that rows share are given
    for the whole matrix.
    """
    rows, inputs = values_ref.shape
    height, group = weight.block
    most_rows, most_inputs = ASCEND_PIECE if backend == "ascend" else TPU_PIECE
    strip = math.gcd(most_rows, rows, height if height > 1 else 0)
    per_byte = values_in_element(weight.format)

    @pl.loop(0, rows // strip)
    def each_strip(index: Array) -> None:
        own = pl.ds(pl.multiple_of(index * strip, strip), strip)
        scale_rows = own
        if height > 1:  # the padding of an edge block may lie past the last scale
            row = lax.div(first_row + index * strip, height)
            scale_rows = pl.ds(jnp.minimum(row, weight.scales.shape[0] - 1), 1)
        for start, stop in _pieces(inputs, math.lcm(group, per_byte), most_inputs):
            data = weight.data[own, start // per_byte : stop // per_byte]
            is_in_words = backend == "ascend" and data.shape[1] % WORD_BYTES == 0
            values = (_decode_words if is_in_words else _decode)(data, weight.format)
            scales = weight.scales[scale_rows, start // group : pl.cdiv(stop, group)]
            scaled = _scaled(values, decode_scales(scales, weight.format))
            values_ref[own, start:stop] = scaled.astype(values_ref.dtype)


def _pieces(inputs: int, group: int, most: int) -> list[tuple[int, int]]:
    """Cuts a row into ranges that each hold whole groups, or lie within one."""
    if group > most:
        starts = [x for first in range(0, inputs, group) for x in range(first, first + group, most)]
    else:
        starts = [*range(0, inputs, most // group * group), inputs // group * group]
    edges = sorted({min(start, inputs) for start in starts} | {inputs})
    return list(pairwise(edges))


def _scaled(values: Array, scales: Array) -> Array:
    """Multiplies each of a row's equal groups by its scale."""
    groups = scales.shape[1]
    if groups == 1:
        return values * scales
    column = jnp.broadcast_to(scales, (len(values), groups)).reshape(-1, 1)
    return (values.reshape(len(column), -1) * column).reshape(values.shape)


def _decode(data: Array, format: Format) -> Array:
    """Returns the float32 values that rows of bytes hold, before their scales."""
    if format == "fp8":
        return lax.bitcast_convert_type(data, jnp.float8_e4m3fn).astype(jnp.float32)
    if format == "int8":
        return lax.bitcast_convert_type(data, jnp.int8).astype(jnp.float32)
    wide = data.astype(jnp.int32)
    nibbles = jnp.stack([wide & 15, wide >> 4], axis=-1).reshape(len(data), -1)
    if format == "int4":
        return (nibbles - 8).astype(jnp.float32)
    # E2M1's sizes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, which lie on three lines.
    code = (nibbles & 7).astype(jnp.float32)
    size = jnp.maximum(jnp.maximum(code * 0.5, code - 2), code * 2 - 8)
    return jnp.where(nibbles < 8, size, -size)


def _decode_words(data: Array, format: Format) -> Array:
    """Computes `_decode` on several values in each 32-bit word, through float16.

    That takes Ascend a fraction of the time. Mosaic has neither the type nor these views.
    """
    if format == "int4":
        signed = data.view(jnp.int32) ^ np.uint32(0x88888888).view(np.int32)
        values = signed.view(jnp.int4).astype(jnp.float16)
    elif format == "mxfp4":
        values = _small_floats(data.view(jnp.int4), exponent_bits=2, mantissa_bits=1)
    elif format == "fp8":
        values = _small_floats(data.view(jnp.int8), exponent_bits=4, mantissa_bits=3)
    else:
        values = data.view(jnp.int8)
    return values.astype(jnp.float32)


def _small_floats(codes: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    """Moves each signed code's fields to float16's, and corrects the bias. No code is a NaN."""
    shift = 10 - mantissa_bits
    fields = 0x8000 | (1 << exponent_bits + mantissa_bits) - 1 << shift
    # From 1,024 to 2,048, float16 counts in ones, so the low bits of this sum are the code's.
    pairs = (codes.astype(jnp.float16) + 1536).view(jnp.int32)
    moved = (pairs << shift) & np.uint32(fields << 16 | fields).view(np.int32)
    return moved.view(jnp.float16) * 2.0 ** (16 - 2 ** (exponent_bits - 1))
