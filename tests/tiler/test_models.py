"""Loops, branches, windows, random bits, masks and long axes."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shaped
from jax import lax

import ascend_xla_backend as ascend
from tests.tiler.functions import FUNCTIONS
from tests.tiler.models import MODELS
from tests.tiler.support import arrays, assert_matches

QUICK = ["while", "long regrouping scan", "large pool", "ragged dot", "band", "hidden rows"]
# The default schedules of the first release.
RELEASED = json.loads(Path(__file__).with_name("released_schedules.json").read_text())


@pytest.mark.parametrize("name", QUICK)
def test_it_matches_xla_in_small_blocks_with_tails(name):
    function, *shapes = MODELS[name]
    assert_matches(function, arrays(*shapes), block=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_what_models_hold_matches_xla_and_is_safe(name):
    function, *shapes = MODELS[name]
    arguments = arrays(*shapes)
    tiled = assert_matches(function, arguments)
    found = {x.severity for each in ascend.compile(tiled, *arguments) for x in ascend.check(each)}
    assert found <= {"unproved"}
    if name not in QUICK and max(x.size for x in arguments) < 1000 and "gradient" not in name:
        assert_matches(function, arguments, block=4)


def test_only_the_branch_that_is_taken_is_launched():
    def either(is_first, x):
        return lax.cond(is_first, jnp.exp, jnp.tanh, x)

    [x], tiled = arrays((5, 9)), ascend.tile(either)
    before = ascend.launches().copy()
    np.testing.assert_allclose(tiled(jnp.array(True), x), jnp.exp(x), rtol=1e-6)
    assert {name for name, _ in ascend.launches() - before} == {"either_1", "either_2_2"}


def test_typed_keys_come_and_go_and_give_jaxs_bits():
    def draw(key):
        key, own = jax.random.split(key)
        return key, jax.random.bits(own, (3, 5))

    (key, bits), (expected_key, expected) = (
        f(jax.random.key(7)) for f in (ascend.tile(draw), draw)
    )
    assert key == expected_key
    np.testing.assert_array_equal(bits, expected)


@pytest.mark.parametrize("name", ["lookup", "cond", "counted loop"])
def test_a_schedule_of_the_first_release_still_runs(name):
    function, *shapes = FUNCTIONS[name]
    arguments = arrays(*shapes)
    actual = ascend.tile(function)(*arguments, schedule=RELEASED[name])
    np.testing.assert_allclose(actual, function(*arguments), atol=1e-5)


@pytest.mark.slow
def test_every_schedule_of_the_first_release_is_taken():
    for name, schedule in RELEASED.items():
        function, *shapes = FUNCTIONS[name]
        text = ascend.tile(function).explain(*(Shaped(x, "f4") for x in shapes), schedule=schedule)
        assert text.count("parallel steps") == len(schedule)
