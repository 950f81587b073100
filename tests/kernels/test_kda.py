from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LingError, kernels
from ling_jax.kernels import KdaSchedule
from ling_jax.kernels.delta_rule.reference import recurrence
from tests.recurrent import oracles
from tests.support import BACKENDS, DATA, relative_error

CASES = ["len1", "len63", "len200", "decay_floor", "repeated_keys"]
on_every_backend = pytest.mark.parametrize("backend", BACKENDS)


def golden(case):
    with np.load(DATA / "kda.npz") as arrays:
        names = ["q", "k", "v", "g", "beta", "initial_state", "o", "final_state"]
        return [arrays[f"{case}.{name}"][None] for name in names]


def random_inputs(batch, time, heads=2, key=32, value=32):
    random = np.random.default_rng(0)
    q, k, g = random.standard_normal((3, batch, time, heads, key), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = random.standard_normal((batch, time, heads, value), np.float32)
    beta = random.random((batch, time, heads), np.float32)
    state = random.standard_normal((batch, heads, key, value), np.float32)
    return [q, k, v, -5 / (1 + np.exp(3 - 3 * g)), beta, state]


def by_definition(*inputs):
    rows = [oracles.recurrence(*row) for row in zip(*inputs, strict=True)]
    return [np.stack(x) for x in zip(*rows, strict=True)]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5, rtol=0, equal_nan=False)
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4, rtol=0, equal_nan=False)


@pytest.mark.parametrize("case", CASES)
def test_the_reference_recurrence_matches_the_golden_data(case):
    *inputs, output, state = golden(case)
    assert_close(recurrence(*inputs, np.array([output.shape[1]])), (output, state))


@on_every_backend
@pytest.mark.parametrize("case", CASES)
def test_float32_matches_the_golden_data(case, backend):
    *inputs, output, state = golden(case)
    assert_close(kernels.kda(*inputs, backend=backend), (output, state))


@on_every_backend
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_operands_stay_close_to_the_golden_data(case, backend):
    q, k, v, *rest, output, state = golden(case)
    result = kernels.kda(*(x.astype(jnp.bfloat16) for x in (q, k, v)), *rest, backend=backend)
    limit = 3e-2 if case == "repeated_keys" else 1e-2
    assert relative_error(result[0], output) < limit
    assert relative_error(result[1], state) < limit


@pytest.mark.parametrize("case", CASES)
def test_so_does_the_widest_tuned_schedule(case):
    q, k, v, *rest, output, state = golden(case)
    narrow, schedule = (
        (x.astype(jnp.bfloat16) for x in (q, k, v)),
        KdaSchedule("staged", 128, 16, 4, 1),
    )
    result = kernels.kda(*narrow, *rest, backend="ascend", schedule=schedule)
    limit = 3e-2 if case == "repeated_keys" else 1e-2
    assert max(relative_error(result[0], output), relative_error(result[1], state)) < limit


def test_a_gate_past_its_bound_is_refused_and_exact_once_declared():
    inputs = random_inputs(1, 64)
    inputs[3] = np.full_like(inputs[3], -20)
    with pytest.raises(LingError, match="g reaches -20, below lower_bound=-5"):
        kernels.kda(*inputs, backend="ascend")
    for backend in ("xla", "ascend"):
        assert_close(kernels.kda(*inputs, None, -20.0, backend), by_definition(*inputs))


def test_under_jit_a_gate_past_its_bound_gives_nan_and_not_a_wrong_answer():
    inputs = random_inputs(1, 64)
    inputs[3] = np.full_like(inputs[3], -5.5)
    assert np.isnan(jax.jit(partial(kernels.kda, backend="ascend"))(*inputs)[0]).all()


def test_a_schedule_that_cannot_cover_the_gate_is_refused():
    with pytest.raises(LingError, match=r"band=32.*down to -2\.45"):
        kernels.kda(*random_inputs(1, 64), backend="ascend", schedule=KdaSchedule(band=32))


def test_float16_inputs_are_multiplied_as_float32():
    inputs = random_inputs(1, 64)
    inputs[:3] = [x.astype(np.float16) for x in inputs[:3]]
    results = kernels.kda(*inputs, backend="ascend"), by_definition(*inputs)
    assert max(map(relative_error, *results)) < 1e-3


@pytest.mark.parametrize(
    "schedule",
    [
        KdaSchedule(),
        KdaSchedule(chunk=128, band=16, value_split=2, buffers=1),
        KdaSchedule(chunk=16, band=4, value_split=4),
        KdaSchedule(form="staged"),
        KdaSchedule(form="staged", chunk=32, band=8, value_split=4, buffers=1),
        KdaSchedule(form="recurrent", value_split=2),
    ],
)
def test_every_schedule_gives_the_same_answer_in_a_random_pipe_order(schedule):
    inputs = random_inputs(2, 150, heads=3, key=128, value=128)
    with ascend.emulate(shuffle=7):
        result = kernels.kda(*inputs, backend="ascend", schedule=schedule)
    assert_close(result, by_definition(*inputs))


@pytest.mark.parametrize(("time", "name"), [(200, "kda_chunked"), (1, "kda_recurrent")])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_same_source_lowers_for_tpu_and_for_ascend(time, name, dtype):
    inputs = random_inputs(2, time, heads=4, key=128, value=128)
    inputs[:3] = [x.astype(dtype) for x in inputs[:3]]
    traced = jax.jit(partial(kernels.kda, backend="pallas")).trace(*inputs)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text and name in text
    options = {"backend": "ascend", "schedule": KdaSchedule(name.removeprefix("kda_"))}
    [program] = ascend.compile(partial(kernels.kda, **options), *inputs, target="910_9362")
    assert (program.name, program.chip.name) == (name, "910_9362")


def test_misshapen_inputs_are_refused_by_name():
    *inputs, state = random_inputs(1, 4, value=48)
    with pytest.raises(LingError, match="initial_state has shape"):
        kernels.kda(*inputs, state.swapaxes(2, 3))
    with pytest.raises(LingError, match="each must be from 0 to 4"):
        kernels.kda(*inputs, lengths=[5])
    with pytest.raises(LingError, match="no backend 'cuda'"):
        kernels.kda(*inputs, backend="cuda")
