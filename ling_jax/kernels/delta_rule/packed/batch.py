"""The packed batch that both kernels take.

Each array is compiled for a capacity, and the caller's own may be shorter along its first axis.
The kernels touch only the rows that the batch's counts allow, whatever `cu_seqlens` holds.
"""

from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.delta_rule.gates import L2_EPSILON
from ling_jax.kernels.pallas import Ref

Leaf = TypeVar("Leaf")  # an array, its type, its BlockSpec or its ref

SCALARS = pl.BlockSpec(memory_space=pltpu.SMEM)
IN_MEMORY = pl.BlockSpec(memory_space=pl.ANY)


class PackedBatch(NamedTuple, Generic[Leaf]):
    """The tokens of several sequences, end to end."""

    sequences: Leaf  # [] how many there are
    tokens: Leaf  # [] how many rows the caller's q, k, v, g and beta have
    cu_seqlens: Leaf  # [sequences + 1] where each sequence starts, and where the last one ends
    settings: Leaf  # float32 [2]: the scale of q, and whether to normalise q and k
    q: Leaf  # [tokens, heads * width], as are k, v and g
    k: Leaf
    v: Leaf
    g: Leaf
    beta: Leaf  # [tokens, heads]


BATCH_SPECS = PackedBatch(*[SCALARS] * 4, *[IN_MEMORY] * 5)


def token_range(batch: PackedBatch[Ref], sequence: Array) -> tuple[Array, Array]:
    """Returns a sequence's first token and its length, cut to the caller's arrays."""
    tokens = batch.tokens[...]
    start = jnp.clip(batch.cu_seqlens[sequence], 0, tokens)
    end = jnp.clip(batch.cu_seqlens[sequence + 1], start, tokens)
    return start, end - start


def normalised(batch: PackedBatch[Ref], x: Array, scale: Array | float = 1.0) -> Array:
    """Returns rows of q or k in float32, of length `scale` if the batch asks for that."""
    x = x.astype(jnp.float32)
    inverse_length = lax.rsqrt((x * x).sum(1, keepdims=True) + L2_EPSILON)
    return x * (jnp.where(batch.settings[1] != 0, inverse_length, 1.0) * scale)
