"""The kernels equal the token recurrence on the inputs that break chunked forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LingError, kernels
from ling_jax.kernels import KdaSchedule
from ling_jax.kernels.delta_rule import reference
from ling_jax.kernels.delta_rule.batch import recur_batch
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.tuning.workloads import WORKLOADS
from tests.recurrent.conftest import KINDS
from tests.recurrent.oracles import recurrence
from tests.support import BACKENDS, relative_error

TIME, HEADS, KEY, VALUE = 130, 4, 16, 32  # one shape, so that a kernel is compiled once
on_every_backend = pytest.mark.parametrize(
    "backend", [pytest.param(x, marks=[pytest.mark.slow] * (x != "cpu")) for x in BACKENDS]
)


def draw(kind, time=TIME, value=VALUE):
    random = np.random.default_rng(0)
    q, k = random.standard_normal((2, time, kind.key_heads, KEY), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = random.standard_normal((time, HEADS, value), np.float32)
    g = -5 / (1 + np.exp(3 - 3 * random.standard_normal((time, HEADS, kind.decays), np.float32)))
    beta = random.random((time, HEADS), np.float32) if kind.has_beta else None
    return Inputs(q, k, v, g, beta), random.standard_normal((HEADS, KEY, value), np.float32)


def run(kind, backend, inputs, state, length=None, schedule=None):
    batch, states = jax.tree.map(lambda x: x[None], (inputs, state))
    lengths = np.int32([len(inputs.v) if length is None else length])
    results = recur_batch(batch, states, lengths, kind.lower_bound, backend, schedule)
    return [np.asarray(x)[0] for x in results]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5, rtol=0, equal_nan=False)
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4, rtol=0, equal_nan=False)


@on_every_backend
def test_no_decay_overflows_or_hides_a_smaller_one(kind, backend):
    inputs, state = draw(kind)
    shape = inputs.g.shape
    gates = [-5, np.resize([-5, 0], shape[1:])]
    if kind.lower_bound is None:
        is_rare = np.random.default_rng(1).random(shape) < 0.05
        gates += [-20, *(np.where(is_rare, x, inputs.g / 100) for x in (-90, -1e4, -3e38, -np.inf))]
    for gate in gates:
        case = inputs._replace(g=np.broadcast_to(np.float32(gate), shape))
        assert_close(run(kind, backend, case, state), recurrence(*case, state))


@on_every_backend
def test_identical_keys_do_not_blow_up_the_inverse(kind, backend):
    (q, k, v, g, beta), state = draw(kind)
    q, k, v = (x.astype(jnp.bfloat16) for x in (q, np.broadcast_to(k[:1], k.shape), v))
    beta = np.full_like(beta, 0.99) if kind.has_beta else None
    inputs = Inputs(q, k, v, np.full_like(g, -1e-4), beta)
    results = run(kind, backend, inputs, state), recurrence(*inputs, state)
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 3e-2


@on_every_backend
def test_prefill_and_decode_agree_on_which_way_the_state_lies(kind, backend):
    inputs, state = draw(kind, TIME + 3)
    expected, outputs = recurrence(*inputs, state), []
    for piece in (slice(TIME), *(slice(t, t + 1) for t in range(TIME, TIME + 3))):
        output, state = run(kind, backend, jax.tree.map(lambda x, at=piece: x[at], inputs), state)
        outputs.append(output)
    assert_close((np.concatenate(outputs), state), expected)


@on_every_backend
def test_no_output_depends_on_a_later_token_even_in_its_rounding(kind, backend):
    inputs, state = draw(kind)
    changed = jax.tree.map(lambda x: np.concatenate([x[:21], x[:20:-1]]), inputs)
    first, second = (run(kind, backend, x, state)[0] for x in (inputs, changed))
    np.testing.assert_array_equal(first[:21], second[:21])


@on_every_backend
@pytest.mark.parametrize(("time", "length"), [(TIME, 70), (TIME, 0), (1, 0)])
def test_padding_neither_decays_nor_writes_even_if_it_is_nan(kind, backend, time, length):
    inputs, state = draw(kind, time)
    expected = recurrence(*jax.tree.map(lambda x: x[:length], inputs), state)
    for x in inputs.arrays():
        x[length:] = np.nan
    output, state = run(kind, backend, inputs, state, length)
    assert_close((output[:length], state), expected)
    assert not output[length:].any()


@pytest.mark.slow
def test_the_staged_form_is_the_same_in_a_random_pipe_order(kind):
    inputs, state = draw(kind)
    schedule = KdaSchedule("staged", 32, 16 if kind.lower_bound else 1, value_split=2)
    with ascend.emulate(shuffle=7):
        result = run(kind, "ascend", inputs, state, schedule=schedule)
    assert_close(result, recurrence(*inputs, state))


@pytest.mark.slow
def test_the_xla_form_has_the_recurrences_gradient(kind):
    arguments = jax.tree.map(lambda x: x[None], draw(kind, time=40))

    def gradients(function):
        loss = jax.grad(lambda xs: sum((x**2).sum() for x in function(*xs)))
        return jax.tree.leaves(jax.jit(loss)(arguments))

    found = gradients(lambda x, state: recur_batch(x, state, None, kind.lower_bound, "xla", None))
    expected = gradients(lambda x, state: reference.recurrence(*x, state, np.array([40])))
    assert max(map(relative_error, found, expected)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("time", [200, 1])
@pytest.mark.parametrize("kernel", ["kda_unbounded", "gdn", "lightning"])
def test_the_same_source_lowers_for_tpu(kernel, time):
    inputs, state = WORKLOADS[kernel](tokens=time).arguments
    traced = recur_batch.trace(inputs, state, None, None, "pallas", None)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_the_public_functions_take_scalar_gates_and_grouped_heads():
    inputs, state = draw(KINDS["gdn"], time=5)
    q, k, v, g, beta = (x[None] for x in inputs)
    gated = kernels.gated_delta_rule(q, k, v, g[..., 0], beta, state[None])
    assert_close([x[0] for x in gated], recurrence(*inputs, state))
    fixed = inputs._replace(g=np.broadcast_to(inputs.g[0], inputs.g.shape), beta=None)
    lightning = kernels.lightning_attention(q, k, v, g[0, 0, :, 0], state[None])
    assert_close([x[0] for x in lightning], recurrence(*fixed, state))

    with pytest.raises(LingError, match="q has 2 heads, which must divide the 3 of v"):
        kernels.gated_delta_rule(q, k, v[:, :, :3], g[..., 0], beta)
    with pytest.raises(LingError, match="a log decay cannot be above 0"):
        kernels.lightning_attention(q, k, v, np.ones(HEADS))
