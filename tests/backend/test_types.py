"""Every integer type and FP8: arithmetic, conversions and bitcasts, against XLA's own results."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from tests.backend.support import as_kernel, assert_matches_jax, emulated

INTEGERS = ["int32", "uint32", "int16", "uint16", "int8", "uint8"]
FOUR_BITS = ["int4", "uint4"]


def some_quick(values, *quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in values]


def random_bits(*shape, seed=0):
    """int32 of every size, with the values at the edges of each narrower type in the first row."""
    random = np.random.default_rng(seed)
    x = np.int32(random.integers(-(2**31), 2**31, shape) >> random.integers(0, 32, shape))
    edges = [0, 1, -1, 7, 8, 127, 128, -128, 255, 2**15 - 1, 2**15, 2**31 - 1, -(2**31)]
    x.flat[: len(edges)] = np.roll(edges, seed * 2)
    return x


@pytest.mark.parametrize("dtype", some_quick(INTEGERS + FOUR_BITS, "uint32", "uint8"))
def test_integer_arithmetic(dtype):
    def arithmetic(a, b):
        counts = (b % 37 - 2).astype(dtype)
        a, b = a.astype(dtype), b.astype(dtype)
        results = [f(a, b) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)]
        results += [a & b, a | b, a ^ b, ~a, a < b, a >= b, a == b, a & b[:1], a | b[:, :1]]
        for shift in (lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical):
            results += [shift(a, counts), shift(a, jnp.array(3, dtype))]
        results += [lax.div(a, jnp.array(4, dtype)), jnp.where(a > 3, a, b)]
        return [x.astype(jnp.int32) for x in results]

    # For some processors, XLA's compiler crashes on this function as a whole at 8 and 16 bits.
    assert_matches_jax(arithmetic, random_bits(5, 43), random_bits(5, 43, seed=1), is_fused=False)


@pytest.mark.parametrize("dtype", some_quick(INTEGERS, "uint16"))
def test_integer_reductions_and_scalars(dtype):
    def reductions(x):
        a, b = x[1, 0], x[0, 4]
        scalars = [a + b, a // b, a < b, a >> b, lax.shift_right_logical(a, b), a.astype("f")]
        bitwise = [f(x, (1,)) for f in (lax.reduce_or, lax.reduce_and, lax.reduce_xor)]
        extremes = [x.max(0), x.min(1), x.argmax(1), x.argmin(0)]
        shifted = [x << b, x >> (b * 9)]
        return [lax.reduce_sum(x, (1,)), *extremes, *bitwise, *shifted, *(s[None] for s in scalars)]

    assert_matches_jax(reductions, random_bits(5, 21).astype(dtype))


@pytest.mark.parametrize(
    "dtype", some_quick([*INTEGERS, "float32", "bfloat16", "float16"], "float32")
)
def test_conversions_to_every_type(dtype):
    x = random_bits(4, 70)
    if "float" in dtype:
        x = x * np.float32([[1], [0.3], [2], [1e-4]])
        x[1, :3] = np.nan, np.inf, -np.inf

    def conversions(x):
        wide = [x.astype(new) for new in (*INTEGERS, "float32", "bool", "float16")]
        return wide + [x.astype(new).astype("float32") for new in (*FOUR_BITS, "uint8")]

    with np.errstate(over="ignore"):
        assert_matches_jax(conversions, x.astype(dtype))


@pytest.mark.parametrize("dtype", some_quick(["float8_e4m3fn", "float8_e5m2"], "float8_e4m3fn"))
def test_float8_is_stored_converted_and_multiplied(dtype):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32).view(dtype)
    x = np.float32(np.random.default_rng(0).integers(-4, 5, (8, 32)))

    def uses(codes, x):
        small = x.astype(dtype)
        product = jnp.dot(small, small.T, preferred_element_type=jnp.float32)
        return codes.T, codes.astype("bfloat16"), (x * 3.3).astype(dtype), small * small, product

    assert_matches_jax(uses, codes, x)


@pytest.mark.parametrize("width", [8, 25, 200])
def test_bitcasts_between_widths(width):
    def bitcasts(x):
        parts = {new: lax.bitcast_convert_type(x, new) for new in ("uint8", "int16", "int4")}
        flat = [part.reshape(len(x), -1).astype(jnp.int32) for part in parts.values()]
        halves = pltpu.bitcast(x, jnp.int16)
        rejoined = [lax.bitcast_convert_type(part + 1, "int32") for part in parts.values()]
        return *flat, *rejoined, halves, pltpu.bitcast(halves + 1, jnp.uint32)

    assert_matches_jax(bitcasts, random_bits(4, width))


@pytest.mark.parametrize("dtype", some_quick(INTEGERS, "uint8", "int32"))
def test_integer_matmuls_are_exact(dtype):
    a, b = (random_bits(9, 40, seed=seed).astype(dtype) for seed in (0, 1))
    assert_matches_jax(lambda a, b: jnp.dot(a, b.T, preferred_element_type=jnp.int32), a, b)


def test_an_unsigned_index_may_have_its_top_bit_set():
    def row(x, index):
        return lax.dynamic_index_in_dim(x, index[0], allow_negative_indices=False)

    x = random_bits(256, 8)
    np.testing.assert_array_equal(emulated(as_kernel(row), x, np.uint8([200])), x[200:201])
