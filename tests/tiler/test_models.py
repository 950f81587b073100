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
from tests.tiler.models import MODELS, masked_attention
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
    has_many_matmuls = "gradient" in name or "solve" in name  # which compile slowly in small blocks
    if name not in QUICK and max(x.size for x in arguments) < 1000 and not has_many_matmuls:
        assert_matches(function, arguments, block=4)


@pytest.mark.parametrize("blocks", [(16, 64), pytest.param((48, 32), marks=pytest.mark.slow)])
def test_causal_attention_skips_the_hidden_half(blocks):
    """Its 44 or 15 blocks of queries are too many for a cube each, or few enough."""
    causal = masked_attention(lambda query, key: key <= query)
    arguments = arrays(*[(704, 16)] * 3)
    tiled, schedule = ascend.tile(causal), [(*blocks, 16, 2)]
    np.testing.assert_allclose(tiled(*arguments, schedule=schedule), causal(*arguments), atol=1e-5)
    [program] = ascend.compile(tiled, *arguments, schedule=schedule)
    [full] = ascend.compile(
        ascend.tile(masked_attention(jnp.not_equal)), *arguments, schedule=schedule
    )
    assert not ascend.check(program)
    assert ascend.profile(program).roofline.cube_us < 0.6 * ascend.profile(full).roofline.cube_us


@pytest.mark.slow
def test_a_ragged_dot_multiplies_only_the_tiles_that_are_used():
    def work(sizes):
        calls = ascend.record(ascend.tile(lax.ragged_dot), x, w, jnp.array(sizes))
        return sum(ascend.profile(c.program, c.operands).roofline.cube_us for c in calls)

    x, w = arrays((256, 32), (8, 32, 32))
    assert work([32] + [0] * 7) <= work([32] * 8) / 2  # it skips whole blocks of tiles


def test_only_the_branch_that_is_taken_is_launched():
    def either(is_first, x):
        return lax.cond(is_first, jnp.exp, jnp.tanh, x)

    [x], tiled = arrays((5, 9)), ascend.tile(either)
    before = ascend.launches().copy()
    np.testing.assert_allclose(tiled(jnp.array(True), x), jnp.exp(x), rtol=1e-6)
    assert {name for name, _ in ascend.launches() - before} == {"either_1", "either_2_2"}


@pytest.mark.parametrize("compiled", [ascend.tile, ascend.jit])
def test_typed_keys_come_and_go_and_give_jaxs_bits(compiled):
    def draw(key):
        key, own = jax.random.split(key)
        return key, jax.random.bits(own, (3, 5))

    (key, bits), (expected_key, expected) = (f(jax.random.key(7)) for f in (compiled(draw), draw))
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
