"""Every Triton and Mosaic TPU kernel of Tokamax, against Pallas's interpreter.

That cannot run `program_id` inside a loop, or a copy whose size is found at run time. A kernel with
either is held to Tokamax's own XLA implementation.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.backend.foreign_kernels import (
    FLOATS,
    assert_agrees,
    on_a_tpu,
    random_arrays,
    with_gradient,
)

pytest.importorskip("tokamax", reason="tokamax is not installed; it is in the `dev` extra")

import qwix
from absl import flags
from tokamax._src.ops.attention import base as attention
from tokamax._src.ops.attention import pallas_mosaic_tpu as tpu_attention
from tokamax._src.ops.attention import pallas_triton as triton_attention
from tokamax._src.ops.experimental.tpu.splash_attention import splash_attention_kernel as splash
from tokamax._src.ops.experimental.tpu.splash_attention import splash_attention_mask as masks
from tokamax._src.ops.flex_attention import pallas_triton as flex_attention
from tokamax._src.ops.gated_linear_unit import pallas_triton as gated_linear_unit
from tokamax._src.ops.linear_softmax_cross_entropy_loss import pallas_mosaic_tpu as cross_entropy
from tokamax._src.ops.normalization import pallas_triton as normalization
from tokamax._src.ops.normalization import pallas_triton_vjp as normalization_vjp
from tokamax._src.ops.ragged_dot import pallas_mosaic_tpu as tpu_ragged_dot
from tokamax._src.ops.ragged_dot import pallas_triton as triton_ragged_dot
from tokamax._src.ops.ragged_dot.base import RaggedDot

pytestmark = pytest.mark.slow
WARPS = {"num_warps": 4, "num_stages": 2}
OPERATIONS = [
    triton_attention.PallasTritonFlashAttention,
    triton_attention.vjp.PallasTritonFlashAttentionVjp,
    tpu_attention.PallasMosaicTpuFlashAttention,
    tpu_attention.pallas_mosaic_tpu_vjp.PallasMosaicTpuFlashAttentionVjp,
    flex_attention.PallasTritonFlexAttention,
    gated_linear_unit.PallasTritonGatedLinearUnit,
    cross_entropy.PallasMosaicTpuLinearSoftmaxCrossEntropyLoss,
    cross_entropy.PallasMosaicTpuLinearSoftmaxCrossEntropyLossVjp,
    normalization.PallasTritonNormalization,
    normalization_vjp.PallasTritonNormalizationVjp,
    tpu_ragged_dot.PallasMosaicTpuRaggedDot,
    triton_ragged_dot.PallasTritonRaggedDot,
]


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    flags.FLAGS.mark_as_parsed()  # or Tokamax reads pytest's command line
    for operation in OPERATIONS:
        monkeypatch.setattr(operation, "supported_on", lambda self, device: True)


def assert_same(use, kernel, reference, *arguments, **options):
    """Holds one operation to another. `use(operation)` is a function of the arguments."""
    assert_agrees(use(kernel), *arguments, reference=use(reference), **options)


def quantised(x, dtype, axis, tile):
    """With a scale for each tile along one axis."""
    sizes = dict.fromkeys(range(x.ndim), 1) | {axis: tile}
    return qwix.quantize(x, jnp.dtype(dtype), tiled_axes=sizes)


def flash_attention(**options):
    config = triton_attention.Config(block_q=32, block_k=32, **WARPS, **options)
    return triton_attention.PallasTritonFlashAttention(config=config)


@FLOATS
def test_triton_causal_attention_and_its_gradient(dtype):
    arrays = random_arrays(dtype, (1, 72, 2, 24), (1, 72, 1, 24), (1, 72, 1, 24))

    def use(attend):
        return with_gradient(partial(attend, is_causal=True))

    assert_same(use, flash_attention(), attention.DotProductAttention(), *arrays, launches=2)


def test_triton_attention_with_a_bias_and_a_mask_and_its_gradient():
    *arrays, noise = random_arrays("float32", *[(64, 2, 16)] * 3, (2, 64, 64), (1, 64, 64))

    def use(attend):
        mask = jnp.asarray(noise > -1)
        return with_gradient(lambda q, k, v, bias: attend(q, k, v, bias=bias, mask=mask))

    assert_same(use, flash_attention(), attention.DotProductAttention(), *arrays, launches=2)


def test_triton_attention_with_ranges_dropout_and_a_packed_mask():
    *arrays, noise = random_arrays("float32", *[(64, 2, 16)] * 3, (2, 64, 64))

    def use(attend):
        rows = jnp.arange(64)
        shown = jnp.asarray(noise > -1)
        mask = attention.Mask(shown, k_start=rows // 2, k_end=rows + 9, q_end=rows + 50)
        dropout = {"dropout_mask": jnp.asarray(noise < 1), "dropout_rate": 0.2}
        return partial(attend, mask=mask, logits_soft_cap=5.0, **dropout)

    assert_same(use, flash_attention(pack_mask=True), attention.DotProductAttention(), *arrays)


@pytest.mark.parametrize(("stored", "tile"), [("int8", 32), ("int4", 16)])
def test_triton_quantised_attention_split_over_keys(stored, tile):
    def attend(*arrays):
        return flash_attention(split_k=2)(*(quantised(x, stored, 2, tile) for x in arrays))

    assert_agrees(attend, *random_arrays("float32", *[(64, 2, 32)] * 3))


@FLOATS
def test_triton_flex_attention(dtype):
    config = flex_attention.Config(block_q=32, block_k=32, **WARPS)

    def window(shape):
        distances = jnp.arange(shape[-2])[:, None] - jnp.arange(shape[-1])
        return (distances >= 0) & (distances < 20)

    def use(attend):
        return lambda q, k, v, bias: attend(
            q, k, v, score_mod=lambda scores: 5 * jnp.tanh(scores / 5) + bias, mask_mod=window
        )

    kernel = flex_attention.PallasTritonFlexAttention(config=config)
    arrays = random_arrays(dtype, *[(1, 64, 2, 24)] * 3, (1, 2, 64, 64))
    assert_same(use, kernel, flex_attention.base.FlexAttention(), *arrays)


@pytest.mark.parametrize(
    ("dtype", "axis", "subtract_mean"), [("float32", -1, True), ("bfloat16", 1, False)]
)
def test_triton_normalisation_and_its_gradient(dtype, axis, subtract_mean):
    blocks = {"block_m": 4, "block_n": None if axis == -1 else 16, "num_warps": 4}
    backward = normalization_vjp.PallasTritonNormalizationVjp(
        config=normalization_vjp.Config(**blocks)
    )
    norm = normalization.PallasTritonNormalization(
        config=normalization.Config(**blocks), vjp=backward
    )
    normalise = partial(norm, axis=axis, subtract_mean=subtract_mean)

    def run(*arrays):
        return normalise(*arrays), with_gradient(normalise)(*arrays)

    shape = (10, 40) if axis == -1 else (6, 40, 20)
    assert_agrees(run, *random_arrays(dtype, shape, (40,), (40,)), launches=3)


@FLOATS
def test_triton_gated_linear_unit_and_its_gradient(dtype, monkeypatch):
    def in_row_major_order(step, *, grid_n, **_):  # Tokamax's own order asks for the GPU's cores
        return step // grid_n, step % grid_n

    def use(unit):
        return with_gradient(partial(unit, activation=jax.nn.swish))

    monkeypatch.setattr(gated_linear_unit.grid, "get_cheapest_grid_pids", in_row_major_order)
    config = gated_linear_unit.Config(block_m=32, block_n=32, block_k=32, **WARPS)
    kernel = gated_linear_unit.PallasTritonGatedLinearUnit(config=config)
    arrays = random_arrays(dtype, (40, 72), (72, 2, 48), scale=0.3)
    assert_same(use, kernel, gated_linear_unit.base.GatedLinearUnit(), *arrays)


def triton_kernel_of_ragged_dot():
    config = triton_ragged_dot.Config(block_m=32, block_n=32, block_k=32, **WARPS)
    return triton_ragged_dot.PallasTritonRaggedDot(config=config)


@FLOATS
def test_triton_ragged_dot_and_its_gradient(dtype):
    def use(multiply):
        return with_gradient(partial(multiply, group_sizes=jnp.int32([40, 1, 32, 23])))

    arrays = random_arrays(dtype, (96, 40), (4, 40, 48))
    assert_same(use, triton_kernel_of_ragged_dot(), RaggedDot(), *arrays, launches=3)


@pytest.mark.parametrize(("stored", "tile"), [("int8", 64), ("int8", 16), ("int4", 32)])
def test_triton_quantised_ragged_dot(stored, tile):
    def use(multiply):
        sizes = jnp.int32([40, 0, 33, 23])
        return lambda x, w: multiply(
            quantised(x, "int8", 1, tile), quantised(w, stored, 1, tile), group_sizes=sizes
        )

    arrays = random_arrays("float32", (96, 64), (4, 64, 64))
    assert_same(use, triton_kernel_of_ragged_dot(), RaggedDot(), *arrays)


# This kernel reads the unset parts of its pipeline's buffers, and then masks them. The checker
# reports the reads. The emulator fills those parts with NaN, so the results show that none is used.
READS_UNSET_SCRATCH = {"uninitialised"}


@FLOATS
def test_tpu_ragged_dot_and_its_gradient(dtype):
    def use(multiply):
        return with_gradient(partial(multiply, group_sizes=jnp.int32([100, 0, 156])))

    config = tpu_ragged_dot.Config(input_buffer_count=2 if dtype == "float32" else 3)
    kernel = tpu_ragged_dot.PallasMosaicTpuRaggedDot(config=config)
    arrays = random_arrays(dtype, (256, 136), (3, 136, 136))
    with on_a_tpu():
        assert_same(use, kernel, RaggedDot(), *arrays, launches=3, faults=READS_UNSET_SCRATCH)


@pytest.mark.parametrize("stored", ["int8", "float8_e4m3fn"])
def test_tpu_quantised_ragged_dot_and_its_gradient(stored):
    operation = tpu_ragged_dot.PallasMosaicTpuRaggedDot(qdtype=stored)
    multiply = partial(operation, group_sizes=jnp.int32([100, 156]))
    with on_a_tpu():
        arrays = random_arrays("bfloat16", (256, 256), (2, 256, 128))
        assert_agrees(with_gradient(multiply), *arrays, launches=3, faults=READS_UNSET_SCRATCH)


@FLOATS
def test_tpu_attention_and_its_gradient(dtype):
    attend = partial(tpu_attention.PallasMosaicTpuFlashAttention(), is_causal=True)
    arrays = random_arrays(dtype, (1, 256, 2, 64), (1, 256, 1, 64), (1, 256, 1, 64))
    assert_agrees(with_gradient(attend), *arrays, launches=2)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_splash_attention_with_a_stored_mask_and_its_gradient(is_dynamic):
    config = splash.SplashConfig(*[128] * 6, attn_logits_soft_cap=5.0)
    mask = masks.make_random_mask((256, 256), 0.5, 0)
    ids = np.int32(np.arange(256) >= 90)

    def attend(q, k, v, sinks):
        if is_dynamic:
            kernel = splash.make_dynamic_splash_mha(jnp.asarray(mask), config=config)
        else:
            kernel = splash.make_splash_mha_single_device(mask, config=config)
        return kernel(q, k, v, splash.base.SegmentIds(ids, ids), sinks=sinks)

    arrays = random_arrays("float32", *[(2, 256, 64)] * 3, (2,), scale=0.5)
    assert_agrees(with_gradient(attend), *arrays, launches=2)


def mean_loss(operation, tokens, vocabulary):
    labels = jnp.asarray(np.random.default_rng(0).integers(vocabulary, size=tokens))
    return lambda x, w: operation(x, labels, w, reduction="mean")


def cross_entropy_kernel():
    config = cross_entropy.Config(b_block_size=1024, h_block_size=128, v_block_size=128)
    return cross_entropy.PallasMosaicTpuLinearSoftmaxCrossEntropyLoss(config=config)


@FLOATS
def test_linear_softmax_cross_entropy_and_its_gradient(dtype):
    def use(operation):
        return with_gradient(mean_loss(operation, 2048, 256))

    reference = cross_entropy.base.LinearSoftmaxCrossEntropyLoss()
    arrays = random_arrays(dtype, (2048, 200), (200, 256), scale=0.3)
    assert_same(use, cross_entropy_kernel(), reference, *arrays, launches=2)


def test_linear_softmax_cross_entropy_of_a_ragged_vocabulary():
    """The kernel counts its padding as logits of 0, so here it departs from Tokamax's reference."""
    arrays = random_arrays("float32", (1024, 128), (128, 200), scale=0.3)
    assert_agrees(mean_loss(cross_entropy_kernel(), 1024, 200), *arrays)
