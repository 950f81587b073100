"""Gathers, scatters, dynamic slices, sorts and bitcasts."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shaped
from jax import lax

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.graph.plan import make_plan
from ascend_xla_backend.jaxprs import scan_as_while
from tests.tiler.indexed import INDEXED, swap_slots
from tests.tiler.support import arrays, assert_matches

QUICK = ["combine", "along", "regrouped", "page write", "set computed", "add rows", "inverse"]


def launches(function, *types):
    """The trace of a function's plan, with each kernel named for what it does."""
    plan = make_plan(jax.make_jaxpr(function)(*types), find_chip("910B3"), None)
    return jax.make_jaxpr(plan.run)(types).eqns


@pytest.mark.parametrize("name", QUICK)
def test_it_matches_xla_in_small_blocks_with_tails(name):
    function, *shapes = INDEXED[name]
    assert_matches(function, arrays(*shapes), block=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", INDEXED)
def test_every_way_to_index_matches_xla_and_is_safe(name):
    function, *shapes = INDEXED[name]
    arguments = arrays(*shapes)
    tiled = assert_matches(function, arguments)
    for call in ascend.record(tiled, *arguments):
        assert {x.severity for x in ascend.check(call.program, call.operands)} <= {"unproved"}
    if name not in QUICK:
        assert_matches(function, arguments, block=4)


def test_an_update_is_in_place_and_follows_the_readers_of_the_old_value():
    types = Shaped((10**5, 3, 512), "f4"), Shaped((2,), "i4"), Shaped((3, 512), "f4")
    calls = [x for x in launches(swap_slots, *types) if x.primitive.name == "pallas_call"]
    [update] = (x for x in calls if x.params["input_output_aliases"])
    later = calls[calls.index(update) + 1 :]
    assert update.params["name"] == "fused_scatter"
    assert [x.invars[0].aval.size for x in later].count(10**5 * 3 * 512) <= 1
    for program in ascend.compile(ascend.tile(swap_slots), *types):
        slots = {x.name: [7, 9] for x in program.operands if x.dtype == "i32"}
        traffic = ascend.profile(program, slots).traffic
        assert traffic.loaded + traffic.stored < 2**16


def test_a_bitcast_of_a_stored_array_is_a_view_and_kernels_keep_their_scopes():
    def embed(table, ids):
        with jax.named_scope("model"), jax.named_scope("embed"):
            rows = lax.bitcast_convert_type(table, jnp.bfloat16)[ids]
        return lax.bitcast_convert_type(rows * 2, jnp.uint16)

    equations = launches(embed, Shaped((10**5, 512), "u2"), Shaped((8,), "i4"))
    [call] = (x for x in equations if x.primitive.name not in ("reshape", "bitcast_convert_type"))
    assert "gather" in call.params["name"]
    assert str(call.source_info.name_stack).startswith("model/embed")


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_as_a_while_loop_gives_the_scans_results(reverse):
    def function(x, scale):
        return lax.scan(lambda h, x: (h * scale + x, h - x), x[0], x, reverse=reverse)

    closed = jax.make_jaxpr(function)(*arrays((5, 3), (3,)))
    x, scale = arrays((5, 3), (3,))
    actual = scan_as_while(closed.eqns[-1].params, [scale, x[0], x])
    assert all(map(jnp.allclose, actual, function(x, scale)))
