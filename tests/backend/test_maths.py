import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import erfinv

import ascend_xla_backend as ascend
from tests.backend.support import as_kernel, emulated

SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 3000), np.linspace(0, 100, 5000), [np.inf]])
REALS = np.concatenate([SIZES, -SIZES, [np.nan]]).astype(np.float32)
FUNCTIONS = {
    "exp": (jnp.exp, np.exp),
    "expm1": (jnp.expm1, np.expm1),
    "log": (jnp.log, np.log),
    "log1p": (jnp.log1p, np.log1p),
    "sqrt": (jnp.sqrt, np.sqrt),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "tanh": (jnp.tanh, np.tanh),
    "logistic": (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
    "erf": (lax.erf, np.vectorize(math.erf)),
    "asin": (jnp.arcsin, np.arcsin),
    "acos": (jnp.arccos, np.arccos),
    "atan": (jnp.arctan, np.arctan),
    "sinh": (jnp.sinh, np.sinh),
    "cosh": (jnp.cosh, np.cosh),
    "asinh": (jnp.arcsinh, np.arcsinh),
    "acosh": (jnp.arccosh, np.arccosh),
    "atanh": (jnp.arctanh, np.arctanh),
    "cube": (lambda x: x**3, lambda x: x**3),
    "floor": (jnp.floor, np.floor),
    "ceil": (jnp.ceil, np.ceil),
    "round": (jnp.round, np.round),
    "sign": (jnp.sign, np.sign),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_accurate_over_its_whole_range(name):
    function, reference = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        expected = reference(REALS.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(emulated(as_kernel(function), REALS), expected, 1e-6, 2e-38)


def any_floats(count, seed=0):
    """Normal float32 values with random bits, so of every exponent."""
    bits = np.random.default_rng(seed).integers(0, 2**32, count, np.uint32)
    return np.where(bits & 0x7F800000, bits, 0).view(np.float32)


def assert_same_bits(found, expected):
    """Any NaN stands for any other."""
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(found.astype(np.float32)), is_nan)
    unsigned = f"u{expected.itemsize}"
    np.testing.assert_array_equal(found[~is_nan].view(unsigned), expected[~is_nan].view(unsigned))


def test_sin_cos_and_tan_are_accurate_for_any_angle_and_at_their_zeros():
    near_zeros = np.arange(0, 700_000, 101) * (np.pi / 2)
    nearest_of_all = 16367173 * 2.0**72  # to a multiple of pi / 2
    x = np.concatenate([REALS, near_zeros, [nearest_of_all]], dtype=np.float32)
    x = np.concatenate([x, any_floats(8000)])
    found = emulated(as_kernel(lambda x: jnp.stack([jnp.sin(x), jnp.cos(x), jnp.tan(x)])), x)
    with np.errstate(all="ignore"):
        expected = np.stack([f(x.astype(np.float64)) for f in (np.sin, np.cos, np.tan)])
    np.testing.assert_allclose(found, expected, 4e-7)
    np.testing.assert_array_equal(np.signbit(found[:, x == 0]), np.signbit(expected[:, x == 0]))


def test_the_functions_take_scalars_and_16_bit_floats():
    def function(x):
        first = x[0, 0].astype(jnp.float32)
        scalar = jnp.sin(first) + jnp.arctan2(first, -2.0) + lax.rem(first, 0.75)
        return jnp.cos(x).astype(jnp.float32) + scalar

    x = np.linspace(5, 3000, 64).reshape(4, 16).astype(jnp.bfloat16)
    np.testing.assert_allclose(emulated(as_kernel(function), x), function(jnp.asarray(x)), 1e-6)


EDGES = np.array([0, 1, 0.5, 2, 3, 7.25, 1e-30, 3.4e38, np.inf, np.nan], np.float32)
EDGES = np.concatenate([EDGES, -EDGES])


def pairs_of_floats():
    x, y = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    whole = np.random.default_rng(2).integers(-300, 300, (2, 2000)).astype(np.float32)
    return np.concatenate([[x, y], whole, [any_floats(6000, 0), any_floats(6000, 1)]], axis=1)


def test_atan2_is_right_in_every_quadrant_and_on_every_axis():
    y, x = pairs_of_floats()
    found = emulated(as_kernel(jnp.arctan2), y, x)
    with np.errstate(all="ignore"):
        expected = np.arctan2(y.astype(np.float64), x)
    np.testing.assert_allclose(found, expected, 3e-7, 2e-38)
    np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(y[expected == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_remainder_is_exactly_that_of_the_c_library(dtype):
    with np.errstate(all="ignore"):
        x, y = pairs_of_floats().astype(dtype)
        expected = np.fmod(x, y)
        expected[abs(expected.astype(np.float32)) < np.finfo(np.float32).tiny] *= 0
    assert_same_bits(emulated(as_kernel(lax.rem), x, y), expected)


def test_erf_inv_undoes_erf_and_is_accurate_in_the_tails():
    ends = 1 - np.geomspace(6e-8, 0.1, 500)
    x = np.concatenate([np.linspace(-1, 1, 2001), ends, -ends, EDGES], dtype=np.float32)
    found = emulated(as_kernel(lax.erf_inv), x)
    np.testing.assert_allclose(found, erfinv(x.astype(np.float64)), 1e-6)
    inside = abs(x) <= 1
    np.testing.assert_allclose(np.vectorize(math.erf)(found[inside]), x[inside], 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_nextafter_and_reduce_precision_give_the_bits_that_xla_does(dtype):
    def function(x, y):
        narrower = [lax.reduce_precision(x, *bits) for bits in ((8, 7), (5, 2), (4, 3))]
        return jnp.stack([lax.nextafter(x, y), *narrower])

    with np.errstate(all="ignore"):
        x, y = pairs_of_floats()[:, :4096].astype(dtype)
    assert_same_bits(emulated(as_kernel(function), x, y), np.asarray(jax.jit(function)(x, y)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_functions_of_one_integer_are_exact_in_every_type(dtype):
    def function(x):
        return jnp.stack([lax.population_count(x), lax.clz(x), ~x, -x, jnp.sign(x), x**3])

    below_powers = (1 << np.arange(33)) - 1
    x = np.concatenate([below_powers, below_powers + 1, integers(0)[:958]]).astype(dtype)
    width = 8 * x.itemsize
    bits = [int(value) % 2**width for value in x]
    counts = [[n.bit_count() for n in bits], [width - n.bit_length() for n in bits]]
    expected = [*counts, ~x, -x, np.sign(x), x**3]
    np.testing.assert_array_equal(emulated(as_kernel(function), x), expected)


def test_a_tiled_function_takes_the_bit_functions_and_steps_in_its_own_type():
    def function(x, n):
        return lax.nextafter(x, x + 1), lax.clz(n) + lax.population_count(n), jnp.sin(n * 1.0)

    n = np.arange(512, dtype=np.int32).reshape(8, 64)
    x = (n / 8 + 1).astype(jnp.bfloat16)
    with ascend.emulate():
        found = jax.jit(ascend.tile(function))(x, n)
    for a, b in zip(found, function(jnp.asarray(x), n), strict=True):
        np.testing.assert_allclose(a.astype("f"), b.astype("f"), 1e-6)


def test_powers_follow_the_c_library_at_their_edges():
    values = np.array([0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 7.25, np.inf, -np.inf, np.nan], "f")
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(emulated(as_kernel(jnp.power), x, y), np.power(x, y), 3e-6)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_16_bit_value_widens_exactly_and_narrowing_rounds_to_even(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(emulated(as_kernel(lambda x: x.astype("f")), every), wide)
    with np.errstate(all="ignore"):
        halfway = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate(
            [halfway, np.nextafter(halfway, 0), np.nextafter(halfway, np.inf), REALS]
        )
        expected = x.astype(dtype).astype(np.float32)
    narrowed = emulated(as_kernel(lambda x: x.astype(dtype)), x)
    np.testing.assert_array_equal(narrowed.astype(np.float32), expected)


def integers(seed):
    random = np.random.default_rng(seed)
    edges = [0, 1, -1, 2, 7, 2**24 + 1, 2**31 - 1, -(2**31), 1 - 2**31]
    spread = random.integers(-(2**31), 2**31, 4000) >> random.integers(0, 31, 4000)
    return np.concatenate([(np.tile, np.repeat)[seed](edges, len(edges)), spread]).astype(np.int32)


INTEGER_FUNCTIONS = {
    "div": lax.div,
    "rem": lax.rem,
    "floor_divide": lambda a, b: a // jnp.maximum(b, 1),
    "less": lambda a, b: a < b,
    "greater_equal": lambda a, b: a >= b,
    "wrapping": lambda a, b: a * b + abs(a),
    "shifts": lambda a, b: (a >> 5) + (b << 9) + (a >> 31),
    "bits": lambda a, b: (a & 0x0FF0F) + (b | -256) + (a ^ 5) + ~b,
    "to_int8": lambda a, b: a.astype(jnp.int8) * b.astype(jnp.int8),
    "extremes": lambda a, b: jnp.stack([a[90:].max(), b[90:].min(), a.sum()]),
    "from_float": lambda a, b: (a * 1.7).astype(jnp.int32) + (b * 0.3).astype(jnp.int8),
}


@pytest.mark.parametrize("name", INTEGER_FUNCTIONS)
def test_integer_arithmetic_is_exact(name):
    function, a, b = INTEGER_FUNCTIONS[name], integers(0), integers(1)
    np.testing.assert_array_equal(emulated(as_kernel(function), a, b), function(*jnp.array([a, b])))
