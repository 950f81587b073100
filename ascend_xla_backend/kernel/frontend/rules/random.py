"""JAX's default random number generator, bit for bit.

It is Threefry-2x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". A key is
two uint32 words, along a last axis that `keys.py` has added.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p, threefry_prng_impl

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import (
    Context,
    KernelValue,
    Results,
    decomposition,
    rule,
)

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))  # of four rounds, and of the next four
_KEY_PARITY = np.uint32(0x1BD11BDA)
_KEY_INJECTIONS = 5

_T = TypeVar("_T")


def _threefry(key0: Array, key1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    schedule = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    x0 += key0
    x1 += key1
    for number in range(1, _KEY_INJECTIONS + 1):
        for distance in _ROTATIONS[(number - 1) % 2]:
            x0 += x1
            x1 = x0 ^ ((x1 << distance) + (x1 >> (32 - distance)))  # `+` is cheaper than `|`
        x0 += schedule[number % 3]
        x1 += schedule[(number + 1) % 3] + number
    return x0, x1


@rule("threefry2x32")
def threefry(context: Context, *words: Block) -> Results:
    """Single words go to the scalar unit, where a key is derived in far fewer cycles."""
    builder = context.builder
    moved = [
        Block.of(x.scalar(builder), x.dtype, x.shape) if prod(x.shape) == 1 else x for x in words
    ]
    return context.call(_threefry, *moved)


@decomposition("iota_2x32_shape")
def flat_positions(*, shape: tuple[int, ...], **_: Any) -> tuple[Array, Array]:
    """The high and low words of each element's position. No block is long enough for a high one."""
    zeros = jnp.zeros(shape, jnp.uint32)
    lines = (
        lax.broadcasted_iota(jnp.uint32, shape, axis) * prod(shape[axis + 1 :])
        for axis in range(len(shape))
    )
    return zeros, sum(lines, zeros)


def _for_each_key(function: Callable[[Array], _T], keys: Array) -> _T:
    for _ in keys.shape[:-1]:
        function = jax.vmap(function)
    return function(keys)


@decomposition("random_seed")
def seed(seeds: Array, **_: Any) -> Array:
    low = seeds.astype(jnp.uint32)
    return jnp.stack([jnp.zeros_like(low), low], -1)


@decomposition("random_fold_in")
def fold_in(keys: Array, data: Array) -> Array:
    words = jnp.broadcast_arrays(keys[..., 0], keys[..., 1], np.uint32(0), data.astype(jnp.uint32))
    return jnp.stack(threefry2x32_p.bind(*words), -1)


# How these two lay out their counters depends on `jax_threefry_partitionable`, which JAX reads.


@decomposition("random_split")
def split(keys: Array, *, shape: tuple[int, ...], **_: Any) -> Array:
    return _for_each_key(lambda key: threefry_prng_impl.split(key, shape), keys)


@decomposition("random_bits")
def random_bits(
    keys: Array, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1, **_: Any
) -> list[Array]:
    """Later versions of JAX can take two or four streams, each a word of the cipher's output."""
    generator: Any = threefry_prng_impl

    def streams(key: Array) -> list[Array]:
        if num_streams == 1:
            return [generator.random_bits(key, bit_width, shape)]
        sources = [key] if num_streams == 2 else generator.split(key, (2,))
        words = [word for source in sources for word in generator.raw_bits(source, shape)]
        return [word.astype(f"uint{bit_width}") for word in words]

    return _for_each_key(streams, keys)


@rule("random_wrap", "random_unwrap", "random_clone")
def same_words(context: Context, keys: Block, **_: Any) -> Block:
    return keys


@rule("prng_seed", "prng_random_bits", "stochastic_round")
def tpu_generator(context: Context, *operands: KernelValue, **_: Any) -> NoReturn:
    raise AscendError(
        "this is defined by a TPU's hardware generator, whose results cannot be reproduced.",
        fix="Use `jax.random` with a key, such as `jax.random.bits(jax.random.key(seed), shape)`.",
    )
