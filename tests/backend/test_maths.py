import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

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
