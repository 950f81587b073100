"""The default schedules of generated kernels, and those that are tuned for them."""

import jax
import jax.numpy as jnp
import pytest
from bench_vendor_operators import modelled_us

import ascend_xla_backend as ascend
from ascend_xla_backend.graph.tiling import schedules
from ascend_xla_backend.graph.whole import tuning


def test_a_small_kernel_takes_one_core_group_and_a_large_one_all():
    types = (jax.ShapeDtypeStruct((rows, 128), jnp.float32) for rows in (8, 8192))
    programs = [ascend.compile(ascend.tile(jax.nn.softmax), x)[0] for x in types]
    assert [program.groups for program in programs] == [1, 20]


def test_blocks_of_int8_rows_start_on_32_byte_boundaries():
    x, w = (jax.ShapeDtypeStruct((rows, 4096), jnp.int8) for rows in (32, 4096))
    tiled = ascend.tile(lambda x, w: jnp.dot(x, w, preferred_element_type=jnp.int32))
    columns = [option["schedule"][0][1] for option in tiled.space(x, w)]
    assert columns and all(n % 32 == 0 for n in columns)


@pytest.mark.parametrize(
    "operator, shape, measured_us",
    [
        ("matmul", "M=2048 N=2048 K=512", 21.68),  # shallow, so that a factor stays in L1
        ("matmul", "M=512 N=16384 K=8192", 663.25),  # its weights overflow L2
        ("w8a8_linear", "M=512 N=4096 K=4096", 70.59),
    ],
)
def test_a_default_schedule_is_near_the_vendors_time(operator, shape, measured_us):
    row = {"operator": operator, "shape": shape, "chip": "910B2"}
    assert 0.75 < modelled_us(row) / measured_us < 1.15


def test_a_tuned_schedule_serves_the_same_kernel_wherever_it_is_written(monkeypatch, tmp_path):
    store = tmp_path / "schedules.json"
    monkeypatch.setenv("ASCEND_SCHEDULES", str(store))
    good, bad = (16, 256, 2), (1, 16, 2)
    for module in (schedules, tuning):
        monkeypatch.setattr(module, "estimated_choices", lambda *_: [bad, good])
    x = jax.ShapeDtypeStruct((64, 256), jnp.float32)
    [tuned] = tuning.tune_generated(ascend.jit(lambda x: jnp.exp(x) * x), x, store=store)
    assert tuned.choice == good and tuned.time_us < tuned.default_us

    def default(function, x, target="910B3"):
        return ascend.tile(function, target=target).space(x)[0]["schedule"]

    assert default(lambda y: jnp.exp(y) * y, x) == (good,)
    assert default(lambda y: jnp.exp(y) + y, x) == (bad,)
    assert default(lambda y: jnp.exp(y) * y, x, "910B2") == (bad,)  # which has more cores
