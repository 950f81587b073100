import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shaped
from jax import lax

import ascend_xla_backend as ascend
from ascend_xla_backend.jaxprs import nested_jaxprs
from ling_jax.kernels.delta_rule.reference import recurrence
from tests.support import ROOT
from tests.tiler.functions import FUNCTIONS
from tests.tiler.support import arrays, assert_matches, small_blocks

EXAMPLES = runpy.run_path(str(ROOT / "examples/operators/functions.py"))
QUICK = "softmax,statistics,regroup,pad,rope,cumsum,layer,windowed,depthwise,shift register,rnn"


def kda_types(batch, time, heads=4, width=128):
    token = (batch, time, heads, width)
    narrow, state = [Shaped(token, jnp.bfloat16)] * 3, (batch, heads, width, width)
    return [*narrow, *(Shaped(shape, jnp.float32) for shape in (token, token[:3], state))]


def profiles(function, *types, **options):
    return [ascend.profile(x) for x in ascend.compile(ascend.tile(function), *types, **options)]


@pytest.mark.parametrize("name", QUICK.split(","))
def test_it_matches_xla_in_small_blocks_with_tails(name):
    function, *shapes = FUNCTIONS[name]
    assert_matches(function, arrays(*shapes), block=5)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_kind_of_function_matches_xla_and_is_safe(name):
    function, *shapes = FUNCTIONS[name]
    arguments = arrays(*shapes)
    tiled = assert_matches(function, arguments)
    found = {x.severity for each in ascend.compile(tiled, *arguments) for x in ascend.check(each)}
    assert found == ({"unproved"} if name == "counted loop" else set())  # it indexes by a carry
    if name not in QUICK and max(x.size for x in arguments) < 2000:
        assert_matches(function, arguments, block=8)


def test_xla_is_left_nothing_but_reshapes():
    def primitives(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("jit", "cond", "while"):
                yield from (x for body in nested_jaxprs(equation) for x in primitives(body))
            else:
                yield equation.primitive.name

    for function, *shapes in FUNCTIONS.values():
        if function is not FUNCTIONS["no work"][0]:
            jaxpr = jax.make_jaxpr(ascend.tile(function))(*(Shaped(x, "f4") for x in shapes))
            assert set(primitives(jaxpr)) - {"reshape"} == {"pallas_call"}


def test_it_runs_on_the_emulator_under_jit_and_vmap_with_pytrees_and_static_arguments():
    def scaled(parts, *, power):
        return {"y": parts["x"] ** power * parts["scales"][0]}

    x, scale = arrays((3, 5, 9), (3, 9))
    tiled, before = ascend.tile(scaled, target="910B1"), ascend.launches()["scaled", "910B1"]
    run = jax.jit(jax.vmap(lambda x, scale: tiled({"x": x, "scales": [scale]}, power=3)))
    np.testing.assert_allclose(run(x, scale)["y"], x**3 * scale[:, None], rtol=1e-5)
    assert ascend.launches()["scaled", "910B1"] == before + 1


def test_it_can_close_over_traced_arrays():
    x, y = arrays((5, 9), ())
    result = jax.jit(lambda x, y: ascend.tile(lambda z: z * y + x)(x))(x, y)
    np.testing.assert_allclose(result, x * y + x, atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 3e-3)])
def test_narrow_types_come_back_narrow(dtype, tolerance):
    x, w = arrays((21, 32), (32, 19), dtype=dtype)
    assert_matches(lambda x, w: jax.nn.softmax(x @ w / 8), [x, w], 8, tolerance)


def test_integers_and_masks_are_exact():
    a, b = ((x * 20).astype(jnp.int8) for x in arrays((21, 40), (40, 19)))

    def function(a, b):
        product = jnp.matmul(a, b, preferred_element_type=jnp.int32)
        return product // 3, product > 0, product.max(0)

    assert_matches(function, [a, b], 16, tolerance=0)


def test_recurrent_kda_matches_the_recurrence_that_the_model_uses():
    q, k, v, g, beta, state = arrays(*(x.shape for x in kda_types(2, 5, 2, 16)))
    inputs = q, k / 4, v, -abs(g), jax.nn.sigmoid(beta), state
    actual = ascend.tile(EXAMPLES["recurrent_kda"])(*inputs)
    for a, b in zip(actual, recurrence(*inputs, jnp.full(2, 5)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_a_scans_state_stays_on_chip():
    [short], [long] = (profiles(EXAMPLES["recurrent_kda"], *kda_types(10, n)) for n in (16, 48))
    assert long.traffic.workspace == 0
    assert long.traffic.loaded - short.traffic.loaded < 2 * (10 * 4 * 128 * 128 * 4)  # of 32 states


def test_recording_runs_the_program_that_compile_gives():
    function, *shapes = FUNCTIONS["decay"]
    tiled, arguments = ascend.tile(function), arrays(*shapes)
    [call], [program] = ascend.record(tiled, *arguments), ascend.compile(tiled, *arguments)
    assert str(call.program) == str(program)


def test_attention_never_stores_its_scores_and_computes_them_once():
    [profile] = profiles(EXAMPLES["attention"], *[Shaped((4096, 128), "f2")] * 3)
    products = 2 * 4096 * 4096 * 128 / 4096 / 20 / 1800  # in us, at 4,096 a cycle on 20 cubes
    assert profile.roofline.cube_us == pytest.approx(products, rel=0.05)


def test_a_row_too_long_for_the_buffer_is_reduced_in_a_loop():
    [x] = arrays((2, 60_001))
    tiled = assert_matches(lambda x: jax.nn.softmax(x) * 1e4, [x])
    assert "60,001 reduced, in blocks of" in tiled.explain(x)
    assert "1,000,000 reduced in one pass" in tiled.explain(Shaped((64, 10**6), "f4"))


@pytest.mark.parametrize(
    ("function", "shapes", "kernels"),
    [
        (EXAMPLES["matmul_bias_gelu"], [(1024, 1024), (1024, 1024), (1024,)], 1),
        (EXAMPLES["gated_rms_norm"], [(1024, 512), (1024, 512), (128,)], 1),
        (lambda x, a, b: jnp.tanh(x @ a) @ b, [(1024, 1024)] * 3, 2),
        (lambda x, w: jax.nn.softmax(x @ w), [(1024, 1024)] * 2, 2),
        (lambda x: jax.nn.logsumexp(x, 1).mean(), [(1024, 1024)], 2),
        (lambda x: x / x.sum(), [(1024, 1024)], 3),
    ],
)
def test_it_splits_only_where_one_kernel_would_repeat_or_serialise_work(function, shapes, kernels):
    [default, *_] = ascend.tile(function).space(*(Shaped(x, "f4") for x in shapes))
    assert len(default["schedule"]) == kernels


def test_the_tuner_searches_and_stores_its_space(tmp_path):
    [x], tiled = arrays((200, 96)), ascend.tile(jax.nn.softmax)
    space = tiled.space(x)[:4]
    tuning = ascend.tune(tiled, x, space=space, reference=jax.nn.softmax, progress=False)
    assert len({trial.time_us for trial in tuning.trials}) > 1
    stored = ascend.tuned("softmax", tuning.shape)
    np.testing.assert_allclose(tiled(x, **stored), jax.nn.softmax(x), atol=1e-6)


def test_profiles_name_the_functions_own_lines():
    [profile] = profiles(EXAMPLES["swiglu"], Shaped((256, 512), "f4"))
    assert {x.source.file.rpartition("/")[2] for x in profile.critical_path if x.source} == {
        "functions.py"
    }


def test_it_takes_the_backends_trigonometry_and_unsigned_types():
    def function(x):
        return jnp.sin(x) + (abs(x) * 20).astype(jnp.uint8)

    assert_matches(function, arrays((12, 40)), block=5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: lax.lgamma(x), r"test_tile.py:\d+: `lgamma`: ascend.tile cannot take"),
        (lambda x: x.at[jnp.array([1, 2])].apply(jnp.exp), "`scatter`: `.at...apply` is not"),
        (lambda x: x.astype(jnp.float4_e2m1fn), "no float4_e2m1fn arrays"),
        (lambda x: lax.scan(lambda h, y: (lax.lgamma(h), y), x[0], x), r":\d+: `lgamma`"),
    ],
)
def test_what_it_cannot_take_is_named(function, message):
    with pytest.raises(ascend.AscendError, match=message):
        ascend.tile(function)(jnp.ones((100, 4, 6)))


@pytest.mark.parametrize("schedule", [(), [[4]], [[0, 4, 2]], [["a", 4, 2]], 7])
def test_a_wrong_schedule_is_refused(schedule):
    with pytest.raises(ascend.AscendError, match=r"Give 2 block sizes|one entry for each"):
        ascend.tile(jnp.exp)(jnp.ones((8, 8)), schedule=schedule)


def test_a_block_far_beyond_the_buffer_is_refused_before_compiling():
    tiled, x = ascend.tile(jnp.exp), Shaped((4096, 4096), "f4")
    with pytest.raises(ascend.AscendError, match=r"would hold 64\.0 MiB"):
        ascend.compile(tiled, x, schedule=small_blocks(tiled, [x], 4096))
