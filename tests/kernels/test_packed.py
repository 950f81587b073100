"""Products with quantised matrices, which each backend's kernels open themselves."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax.kernels.activation import SwiGlu
from ling_jax.kernels.dense.api import project
from ling_jax.kernels.dense.schedule import MatmulSchedule
from ling_jax.kernels.experts import reference
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.weight import Weight, storage_dtype, values_in_element
from tests.quantised import random_matrix
from tests.support import relative_error
from tests.w8a8 import SCHEMES, Int8Matrix

F32 = jnp.dtype("float32")
BF16 = jnp.dtype("bfloat16")
WEIGHTS_ALONE = ["fp8", "mxfp4", "int8", "int4"]
SMALL_BLOCKS = MatmulSchedule(16, 128)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def shuffled(backend):
    return ascend.emulate(shuffle=5) if backend == "ascend" else nullcontext()


def packed(format, *shape, seed=0, **options):
    data, scales, block, values = random_matrix(format, shape, seed, **options)
    return Weight(data, scales.view(storage_dtype(scales.dtype)), format, block=block), values


def stacked(weights):
    return jax.tree.map(lambda *parts: np.stack(parts), *weights)


@pytest.mark.parametrize("backend", [pytest.param("pallas", marks=pytest.mark.slow), "ascend"])
@pytest.mark.parametrize("format", WEIGHTS_ALONE)
def test_every_code_is_decoded_exactly_across_pieces_and_ragged_blocks(format, backend):
    weight, values = packed(format, 150, 1120)
    columns = np.r_[0:8, 1016:1032, 1112:1120]
    with shuffled(backend):
        found = project(np.eye(1120, dtype="f")[columns], weight, F32, backend, SMALL_BLOCKS)
    np.testing.assert_array_equal(found.T, values[:, columns])


@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_a_slice_that_cuts_groups_and_words(format):
    weight, values = packed(format, 6, 32)
    cut = Weight(weight.data[:, :3], weight.scales.repeat(3, 1), format, block=(1, 2))
    found = project(np.eye(6, dtype="f"), cut, F32, "ascend")
    np.testing.assert_array_equal(found.T, values[:, :6])


@pytest.mark.parametrize("backend", ["xla", "pallas", "ascend"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_w8a8_is_the_exact_product_of_its_integers(scheme, backend):
    matrix = Int8Matrix.of(normal(150, 96, seed=1), scheme, reach=2.0)  # so that some saturate
    x = normal(20, 96)
    x[3] = 0
    with shuffled(backend):
        found = project(x, matrix.as_weight(), BF16, backend, SMALL_BLOCKS)
    np.testing.assert_allclose(found, matrix(x), rtol=1e-6, atol=1e-6)


def test_gradients_pass_straight_through_w8a8s_rounding():
    matrix = Int8Matrix.of(normal(8, 32))
    gradient = jax.grad(lambda x: project(x, matrix.as_weight(), F32, "xla").sum())(normal(1, 32))
    np.testing.assert_allclose(gradient[0], matrix.scales @ matrix.integers, atol=1e-5)


def three_experts(kind, outputs, inputs, seed):
    """Returns a stack, and the function of each expert."""
    if kind in WEIGHTS_ALONE:
        weight, values = packed(kind, 3, outputs, inputs, seed=seed)
        return weight, [partial(np.matmul, each) for each in values]
    values = normal(3, outputs, inputs, seed=seed) / 8
    matrices = [Int8Matrix.of(each, kind, reach=2.0 + seed + n) for n, each in enumerate(values)]
    return stacked(matrix.as_weight() for matrix in matrices), matrices


@pytest.mark.parametrize(
    ("kinds", "backend"),
    [
        (("dynamic",) * 3, "ascend"),
        (("static_asymmetric", "static", "static_asymmetric"), "ascend"),
        (("mxfp4", "dynamic_asymmetric", "fp8"), "ascend"),
        pytest.param(("int4", "fp8", "static"), "pallas", marks=pytest.mark.slow),
        (("dynamic", "static_asymmetric", "dynamic_asymmetric"), "xla"),
        (("dynamic", "static_asymmetric", "static"), "reference"),
    ],
)
def test_experts_of_any_formats_mix_as_a_plain_loop_mixes_them(kinds, backend):
    shapes = (160, 64), (160, 64), (64, 160)
    experts = [three_experts(kinds[n], *shapes[n], seed=n) for n in range(3)]
    stacks, (gate, up, down) = zip(*experts, strict=True)
    x = normal(13, 64)
    weights = abs(normal(13, 2, seed=4))
    chosen = np.random.default_rng(0).choice([0, 2, 2, 2, 2, 3], (13, 2)).astype(np.int32)
    expected = np.zeros(x.shape)
    for (token, choice), e in np.ndenumerate(chosen):
        if e < 3:
            opening = gate[e](x[token])
            opened = np.minimum(opening / (1 + np.exp(-opening)), 2)
            expected[token] += weights[token, choice] * down[e](
                opened * up[e](x[token]).clip(-2, 2)
            )

    routed = partial(mix_experts, backend=backend, schedule=SMALL_BLOCKS)
    mix = jax.jit(reference.mix_experts, static_argnums=(4, 5))
    with shuffled(backend):
        found = (mix if backend == "reference" else routed)(
            x, chosen, weights, stacks, SwiGlu(2.0), F32
        )
    assert relative_error(found, expected) < 2e-6


def described(format, *shape):
    *stack, outputs, inputs = shape
    block = {"fp8": (128, 128), "w8a8": (1, inputs)}.get(format, (1, 32))
    scale_dtype = {"mxfp4": "u1", "int8": "u2", "int4": "u2"}.get(format, "f4")
    data = jax.ShapeDtypeStruct((*stack, outputs, inputs // values_in_element(format)), "u1")
    scales = jax.ShapeDtypeStruct((*stack, outputs // block[0], inputs // block[1]), scale_dtype)
    return Weight(data, scales, format, block=block)


def at_flashs_shapes(format, tokens, backend):
    x = jax.ShapeDtypeStruct((tokens, 2560), F32)
    routes = [jax.ShapeDtypeStruct((tokens, 8), dtype) for dtype in ("i4", "f4")]
    up = described(format, 64, 768, 2560)
    stacks = up, up, described(format, 64, 2560, 768)
    yield (
        partial(mix_experts, activation=SwiGlu(4.0), dtype=BF16, backend=backend),
        (x, *routes, stacks),
    )
    yield partial(project, dtype=BF16, backend=backend), (x, described(format, 512, 2560))


@pytest.mark.parametrize(
    "format", [*(pytest.param(x, marks=pytest.mark.slow) for x in WEIGHTS_ALONE), "w8a8"]
)
def test_kernels_take_the_packed_bytes_on_ascend_and_lower_for_tpu(format):
    for function, shapes in at_flashs_shapes(format, 32, "ascend"):
        packed_shapes = {x.shape for x in jax.tree.leaves(shapes) if x.dtype == "u1"}
        for program in ascend.compile(function, *shapes):
            assert packed_shapes & {x.shape for x in program.operands}
            assert ("L0B[0 i8" in str(program)) == (format == "w8a8")
    for function, shapes in at_flashs_shapes(format, 512, "pallas"):
        lowered = jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",))
        assert "tpu_custom_call" in lowered.as_text()


@pytest.mark.parametrize("format", ["fp8", "int4", "w8a8"])
def test_the_checker_finds_nothing_in_a_packed_product(format):
    weight = Int8Matrix.of(normal(150, 96)).as_weight()
    weight = weight if format == "w8a8" else packed(format, 150, 96)[0]
    function = partial(project, dtype=BF16, backend="ascend", schedule=SMALL_BLOCKS)
    [program] = ascend.compile(function, normal(20, 96), weight)
    assert ascend.check(program) == []


def test_w8a8s_default_blocks_keep_up_with_the_vendors_measured_operator():
    """QuantBatchMatmulV3 took 143 us at this shape, on a 910B of 24 cores.

    Blocks of 176 columns fill those cores, but only if the cube loads whole lines of L2.
    https://github.com/hudingyi688/aiconfigurator-npu/blob/90d7765a92/systems/data/ascend_910b/vllm-ascend/0.18.0/QuantBatchMatmulV3.csv
    """
    shapes = jax.ShapeDtypeStruct((512, 12288), F32), described("w8a8", 4096, 12288)
    function = partial(project, dtype=BF16, backend="ascend")
    [program] = ascend.compile(function, *shapes, target="910B2")
    assert ascend.profile(program).time_us < 143
