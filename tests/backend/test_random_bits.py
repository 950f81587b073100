"""`jax.random` in a kernel, against `jax.random` outside one."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from tests.backend.support import as_kernel, emulated

SEED = np.array([-7], np.int32)
SHAPE = (5, 33)


def assert_equal_to_jax(function, *arrays, rtol=0):
    found = emulated(as_kernel(function), *arrays)
    np.testing.assert_allclose(found, jax.jit(function)(*arrays), rtol, rtol)


@pytest.mark.parametrize("partitionable", [True, False])
def test_bits_of_every_width_from_derived_keys_are_the_same(partitionable):
    def function(seed):
        _, key = random.split(random.fold_in(random.key(seed[0]), 3))
        widths = (jnp.uint32, jnp.uint16, jnp.uint8)
        return jnp.stack([random.bits(key, SHAPE, x).astype(jnp.uint32) for x in widths])

    with jax.threefry_partitionable(partitionable):
        assert_equal_to_jax(function, SEED)


@pytest.mark.skipif(
    "num_streams" not in inspect.signature(jax.random.bits).parameters,
    reason="this version of JAX draws one stream at a time",
)
@pytest.mark.parametrize("count", [2, 4])
def test_several_streams_from_one_key_are_the_same(count):
    def function(seed):
        streams = jax.random.bits(jax.random.key(seed[0]), (3, 40), jnp.uint16, num_streams=count)
        return jnp.stack(streams)

    assert_equal_to_jax(function, np.int32([7]))


def test_the_cipher_gives_its_published_test_vector():
    def function(words):
        return jax.extend.random.threefry_2x32(words[:2], words[2:])

    words = np.array([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], np.uint32)
    assert emulated(as_kernel(function), words).tolist() == [0xC4923A9C, 0x483DF7A0]


EXACT = {
    "uniform": lambda key: random.uniform(key, SHAPE),
    "bfloat16": lambda key: random.uniform(key, SHAPE, jnp.bfloat16).astype(jnp.float32),
    "bernoulli": lambda key: random.bernoulli(key, 0.3, SHAPE).astype(jnp.int32),
    "randint": lambda key: random.randint(key, SHAPE, -5, 1000),
    "categorical": lambda key: random.categorical(key, jnp.zeros(SHAPE)),
    "scalar": lambda key: random.uniform(key)[None],
}
ROUNDED = {
    "normal": lambda key: random.normal(key, SHAPE),
    "gumbel": lambda key: random.gumbel(key, SHAPE),
}
QUICK = ("uniform", "normal")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in EXACT | ROUNDED]
)
def test_a_distribution_gives_the_same_samples(name):
    sample = (EXACT | ROUNDED)[name]
    rtol = 2e-6 if name in ROUNDED else 0
    assert_equal_to_jax(lambda seed: sample(random.PRNGKey(seed[0])), SEED, rtol=rtol)


def test_keys_can_be_rearranged_chosen_and_carried():
    def function(keys, index):
        table = jnp.concatenate([keys, random.clone(keys)[::-1]]).reshape(2, 3).T
        chosen = jnp.where(jnp.arange(3) < index[0], table[:, 0], table[:, 1])
        key = lax.fori_loop(0, 3, lambda i, key: random.fold_in(key, i), chosen[index[0]])
        key = lax.cond(index[0] > 0, jax.jit(lambda: key), lambda: keys[0])
        return random.key_data(jnp.concatenate([key[None], chosen[index]]))

    assert_equal_to_jax(function, random.split(random.key(1), 3), np.array([1, 0, 2], np.int32))


@pytest.mark.slow
def test_an_array_of_keys_gives_a_stream_for_each():
    def function(keys):
        folded = jax.vmap(random.fold_in)(keys, jnp.arange(3))
        return jax.vmap(lambda key: random.bits(random.split(key)[1], (9,)))(folded)

    assert_equal_to_jax(function, random.split(random.key(1), 3))


def test_keys_can_be_blocked_operands_scratch_and_results():
    def kernel(keys_ref, bits_ref, last_ref, scratch_ref):
        scratch_ref[0] = keys_ref[1]
        bits_ref[...] = random.bits(scratch_ref[0], (16,))
        last_ref[...] = scratch_ref[...]

    def call(keys):
        bits, last = pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct((3, 16), jnp.uint32), jax.ShapeDtypeStruct((3,), keys.dtype)],
            grid=(3,),
            in_specs=[pl.BlockSpec((2,), lambda i: i)],
            out_specs=[pl.BlockSpec((None, 16), lambda i: (i, 0)), pl.BlockSpec((1,), lambda i: i)],
            scratch_shapes=[pltpu.VMEM((1,), keys.dtype)],
        )(keys)
        return bits, random.key_data(last)

    keys = random.split(random.key(2), 6)
    bits, last = emulated(call, keys)
    np.testing.assert_array_equal(bits, [random.bits(key, (16,)) for key in keys[1::2]])
    np.testing.assert_array_equal(last, random.key_data(keys[1::2]))


def test_keys_can_be_split_in_a_kernel_that_is_recorded_without_jit():
    def function(seed):
        return random.key_data(random.split(random.key(seed[0]))[1])

    [call] = ascend.record(as_kernel(function), SEED)
    np.testing.assert_array_equal(ascend.run(call.program, SEED)[0], function(SEED))


def test_another_generator_is_refused_by_name():
    def function(seed):
        return random.bits(random.key(seed[0], impl="rbg"), SHAPE)

    with pytest.raises(ascend.AscendError, match=r"(?s)key<rbg>.*threefry2x32"):
        ascend.compile(as_kernel(function), SEED)


def test_the_hardware_generator_of_a_tpu_is_refused_by_name():
    def kernel(seed_ref, out_ref):
        pltpu.prng_seed(seed_ref[0])
        out_ref[...] = pltpu.prng_random_bits(SHAPE)

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(SHAPE, jnp.int32))
    with pytest.raises(ascend.AscendError, match=r"(?s)prng_seed.*jax\.random"):
        ascend.compile(call, SEED)
