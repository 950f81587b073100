"""The kernels equal the token recurrence on the inputs that break chunked forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax.kernels import KdaSchedule
from ling_jax.kernels.delta_rule.api import recur
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.rows import Rows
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
    time = len(inputs.v)
    rows = Rows(*np.int32([[0], [length or time], [1], [0]]), stride=time)
    output, states = recur(inputs, state[None], rows, kind.lower_bound, backend, schedule)
    return np.asarray(output), np.asarray(states[0])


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
def test_later_tokens_change_no_output_and_padding_no_state_even_if_it_is_nan(kind, backend):
    inputs, state = draw(kind)
    whole, _ = run(kind, backend, inputs, state)
    expected = recurrence(*jax.tree.map(lambda x: x[:21], inputs), state)
    for x in inputs.arrays():
        x[21:] = np.nan
    output, state = run(kind, backend, inputs, state, length=21)
    assert_close((output[:21], state), expected)
    np.testing.assert_array_equal(output[:21], whole[:21])  # even in their rounding
    assert not output[21:].any()


@pytest.mark.slow
def test_the_staged_form_is_the_same_in_a_random_pipe_order(kind):
    inputs, state = draw(kind)
    schedule = KdaSchedule("staged", 32, 16 if kind.lower_bound else 1, value_split=2)
    with ascend.emulate(shuffle=7):
        result = run(kind, "ascend", inputs, state, schedule=schedule)
    assert_close(result, recurrence(*inputs, state))
