"""The schedules that come with the package."""

import jax
import jax.numpy as jnp
import pytest
from flash_attention import flash_attention

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.tuning.store import read_store
from ascend_xla_backend.tuning.sweep import Problem
from ascend_xla_backend.tuning.verify import verify, with_values
from ascend_xla_backend.validation.predict import predict
from ascend_xla_backend.validation.rows import read_rows
from ling_jax import kernels
from ling_jax.kernels.tuned import SHIPPED
from ling_jax.planner.inputs import find_deployment
from ling_jax.tuning.shapes import workloads_of
from ling_jax.tuning.workloads import WORKLOADS
from sharding import parse_layout
from tests.backend.test_export import assert_passes_both_checks, needs_headers
from tests.support import DATA

ENTRIES = read_store(SHIPPED)


def kda_inputs(batch, time, heads):
    q = jax.ShapeDtypeStruct((batch, time, heads, 128), jnp.bfloat16)
    floats = (q.shape, q.shape[:3], (batch, heads, 128, 128))
    return q, q, q, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in floats)


@pytest.mark.parametrize("shape", [(1, 4096, 4), (32, 1, 4)])
def test_xla_only_reshapes_kdas_floats(shape):
    def primitives(jaxpr):
        for x in jaxpr.eqns:
            if x.primitive.name == "jit":
                yield from primitives(x.params["jaxpr"].jaxpr)
            elif any(jnp.issubdtype(y.aval.dtype, jnp.floating) for y in x.outvars):
                yield x.primitive.name

    traced = jax.make_jaxpr(lambda *x: kernels.kda(*x, backend="ascend"))(*kda_inputs(*shape))
    assert set(primitives(traced.jaxpr)) == {"pallas_call", "reshape"}


@pytest.mark.parametrize(
    ("row", "chip", "workload", "schedule"),
    [
        ("m051", "910_9382", WORKLOADS["matmul"](6144, 6144, 6144, "float16"), {"rows": 1536}),
        ("m060", "910B2", flash_attention(), {"queries": 64, "keys": 512, "buffers": 4}),
    ],
)
def test_pallas_comes_close_to_the_hand_scheduled_programs(row, chip, workload, schedule):
    [program] = ascend.compile(workload.function, *workload.arguments, target=chip, **schedule)
    [by_hand] = (predict(x).time_us for x in read_rows() if x.id == row)
    assert ascend.profile(program).time_us < 1.15 * by_hand


def test_asking_again_for_a_models_workloads_finds_the_same():
    deployment = find_deployment(str(DATA / "qwen3"), parse_layout("tp=2"))
    first, again = ([(x.kernel, x.shape) for x in workloads_of(deployment, [1], [])] for _ in "12")
    assert first == again and "gqa_decode" in dict(first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout", "chip"), [("flash", "a2", "910B3"), ("tiny", "tp=1", "910_9382")]
)
def test_every_kernel_that_the_model_launches_was_tuned(model, layout, chip):
    shipped = [(x.kernel, x.shape) for x in ENTRIES if x.chip == chip]
    found = list(workloads_of(find_deployment(model, parse_layout(layout)), [32], [512]))
    found += WORKLOADS["gqa_decode"](tokens=32), WORKLOADS["gqa_prefill"](tokens=512)  # Qwen3's
    sparse = {"index_scores", "top_k", "mla_gathered"}
    fused = {"kda_decode", "gdn_decode"}  # a step uses ascend_decode.py, which has no schedule
    borrowed = {"kda_unbounded", "gdn", "lightning", "lightning_decode"}  # from the 910B3
    assert {x.kernel for x in found} == set(WORKLOADS) - sparse - fused - borrowed
    assert borrowed <= {x.kernel for x in ENTRIES}
    assert [x.shape for x in found if (x.kernel, x.shape) not in shipped] == []


@pytest.mark.slow
@needs_headers
@pytest.mark.parametrize(
    ("kernel", "tuned_at", "small"),
    [
        ("kda", 4096, {"tokens": 130, "heads": 1}),
        ("mla_decode", 32, {"tokens": 1, "context": 4200, "width": 48, "rank": 32}),
    ],
)
def test_a_tuned_program_passes_the_checker_shuffling_and_the_export_checks(
    kernel, tuned_at, small, tmp_path
):
    [schedule] = (
        x.schedule
        for x in ENTRIES
        if (x.kernel, x.chip) == (kernel, "910B3")
        and (x.shape["tokens"], x.shape["heads"]) == (tuned_at, 4)
    )
    workload = WORKLOADS[kernel](**small)
    problem = Problem(workload.function, with_values(workload.arguments), find_chip("910B3"), {})
    assert verify(problem, schedule, workload.reference(*problem.arguments), 2e-2) > 0
    for number, call in enumerate(ascend.record(workload.function, *problem.arguments, **schedule)):
        assert_passes_both_checks(call, tmp_path / str(number))
