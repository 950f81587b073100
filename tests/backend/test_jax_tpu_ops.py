"""Every kernel under jax.experimental.pallas.ops.tpu, against Pallas's interpreter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import (
    all_gather,
    example_kernel,
    flash_attention,
    matmul,
    megablox,
    paged_attention,
    ragged_paged_attention,
    splash_attention,
)
from jax.experimental.pallas.ops.tpu.paged_attention.quantization_utils import quantize_to_int8
from jax.experimental.pallas.ops.tpu.random import philox, threefry

import ascend_xla_backend as ascend
from tests.backend.foreign_kernels import (
    FLOATS,
    assert_agrees,
    page_table,
    random_arrays,
    segments,
    with_gradient,
)

slow = pytest.mark.slow
KEY = np.uint32([0x9E3779B9, 12345])


def test_example_kernel():
    assert_agrees(example_kernel.double, *random_arrays("float32", (8, 128)))


@slow
@FLOATS
def test_matmul(dtype):
    multiply = partial(matmul.matmul, block_shape=(128, 128), block_k=128)
    assert_agrees(multiply, *random_arrays(dtype, (256, 256), (256, 128)))


@slow
@FLOATS
def test_flash_attention_with_a_bias_and_segments(dtype):
    ids = flash_attention.SegmentIds(segments(256)[None], segments(256)[None])
    attend = partial(flash_attention.flash_attention, segment_ids=ids, causal=True, sm_scale=0.1)
    arrays = random_arrays(dtype, *[(1, 1, 256, 64)] * 3, (1, 1, 256, 256))
    assert_agrees(with_gradient(attend), *arrays, launches=3)


@slow
@FLOATS
def test_grouped_matmul(dtype):
    def multiply(x, weights):
        sizes = jnp.int32([100, 0, 156])
        return megablox.gmm(x, weights, sizes, jnp.dtype(dtype), transpose_rhs=dtype == "bfloat16")

    arrays = random_arrays(dtype, (256, 136), (3, 136, 136))
    assert_agrees(with_gradient(multiply), *arrays, launches=3)


@slow
@pytest.mark.parametrize(("dtype", "is_fused"), [("float32", False), ("bfloat16", True)])
def test_splash_attention(dtype, is_fused):
    """One mask is computed in the kernel, and the other is read from memory."""
    mask = splash_attention.LocalMask((256, 256), (100, 0), 0)
    if is_fused:
        mask = splash_attention.NumpyMask(splash_attention.make_random_mask((256, 256), 0.5, 0))
    sizes = splash_attention.BlockSizes(
        *[128] * (6 if is_fused else 8), use_fused_bwd_kernel=is_fused
    )
    kernel = splash_attention.make_splash_mqa_single_device(
        splash_attention.MultiHeadMask([mask] * 2), block_sizes=sizes, attn_logits_soft_cap=5.0
    )

    def attend(q, k, v, sinks):
        return kernel(q, k, v, splash_attention.SegmentIds(segments(256), segments(256)), sinks)

    arrays = random_arrays(dtype, (2, 256, 64), (256, 64), (256, 64), (2,), scale=0.5)
    assert_agrees(with_gradient(attend), *arrays, launches=2 if is_fused else 3)


@slow
@pytest.mark.parametrize(
    ("dtype", "is_quantised", "options"),
    [
        ("float32", False, {"inline_seq_dim": False}),
        ("bfloat16", False, {"megacore_mode": "kv_head", "attn_logits_soft_cap": 5.0}),
        ("bfloat16", True, {}),
    ],
    ids=["float32", "megacore", "int8"],
)
def test_paged_attention(dtype, is_quantised, options):
    q, k, v = random_arrays(dtype, (2, 4, 128), (2, 8, 16, 128), (2, 8, 16, 128), scale=0.3)
    if is_quantised:
        k, v = quantize_to_int8(k), quantize_to_int8(v)
    attend = partial(paged_attention.paged_attention, pages_per_compute_block=2, **options)
    assert_agrees(attend, q, k, v, np.int32([20, 64]), page_table(2, 4))


@slow
@pytest.mark.parametrize(
    ("dtype", "cache"),
    [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "float8_e4m3fn")],
)
def test_ragged_paged_attention(dtype, cache):
    [q] = random_arrays(dtype, (16, 4, 128), scale=0.3)
    [pages] = random_arrays(cache, (8, 16, 4, 128))
    lengths, starts = np.int32([20, 64]), np.int32([0, 11, 16])
    batch = lengths, page_table(2, 4), starts, np.int32([2])
    options = {"sliding_window": 40, "soft_cap": 5.0}
    if cache != dtype:
        options |= {"k_scale": 0.5, "v_scale": 0.5}
    blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 8}

    def attend(q, pages):
        return ragged_paged_attention.ragged_paged_attention(q, pages, *batch, **options, **blocks)

    def reference(q, pages):  # the interpreter fails on the kernel's masked stores
        return ragged_paged_attention.ref_ragged_paged_attention(q, pages, *batch, **options)

    assert_agrees(attend, q, pages, reference=reference)


@slow
def test_threefry():
    shape = (16, 256)
    assert_agrees(lambda key: threefry.threefry_2x32_count(key, shape, (13, 200), (8, 128)), KEY)


@slow
@pytest.mark.parametrize("is_fused", [True, False])
def test_philox(is_fused):
    def draw(key):
        return philox.philox_4x32_kernel(key, (16, 256), (13, 200), (8, 128), 7, is_fused)

    assert_agrees(draw, KEY)


def test_all_gather_is_refused_since_it_needs_several_devices():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    gather = partial(all_gather.all_gather, mesh=mesh, axis_name="x")
    with pytest.raises(ascend.AscendError, match="device"):
        ascend.compile(gather, jnp.ones((16, 128)))
