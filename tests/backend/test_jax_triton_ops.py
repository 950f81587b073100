"""Every Triton kernel under jax.experimental.pallas.ops.gpu, against Pallas's interpreter."""

from functools import partial

import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.paged_attention.quantization_utils import quantize_to_int8

from tests.backend.foreign_kernels import (
    FLOATS,
    assert_agrees,
    page_table,
    random_arrays,
    segments,
    with_gradient,
)

pytest.importorskip(
    "jax.experimental.pallas.ops.gpu.softmax", reason="this JAX ships no Triton kernels"
)

from jax.experimental.pallas.ops.gpu import (
    attention,
    decode_attention,
    layer_norm,
    paged_attention,
    rms_norm,
)
from jax.experimental.pallas.ops.gpu.softmax import softmax

slow = pytest.mark.slow


@FLOATS
def test_softmax(dtype):
    assert_agrees(softmax, *random_arrays(dtype, (2, 3, 50)))


@slow
@FLOATS
@pytest.mark.parametrize("norm", [layer_norm.layer_norm, rms_norm.rms_norm])
def test_norms(norm, dtype):
    def run(*arrays):
        return norm(*arrays), with_gradient(norm)(*arrays)

    assert_agrees(run, *random_arrays(dtype, (2, 5, 200), (200,), (200,)), launches=4)


@slow
@pytest.mark.parametrize(
    ("dtype", "width", "causal", "ids"),
    [("float32", 24, True, None), ("bfloat16", 32, False, segments(64)[None])],
    ids=["causal", "segments"],
)
def test_attention(dtype, width, causal, ids):
    sizes = attention.BlockSizes(32, 32, 32, 32, 32, 32)

    def attend(q, k, v):
        return attention.mha(q, k, v, ids, sm_scale=0.2, causal=causal, block_sizes=sizes)

    arrays = random_arrays(dtype, *[(1, 64, 2, width)] * 3)
    assert_agrees(with_gradient(attend), *arrays, launches=3)


@slow
@pytest.mark.parametrize(
    ("dtype", "attend", "cache"),
    [
        ("float32", decode_attention.gqa, (2, 64, 2, 32)),
        ("bfloat16", decode_attention.mqa, (2, 64, 32)),
    ],
    ids=["gqa", "mqa"],
)
def test_decode_attention(dtype, attend, cache):
    arrays = random_arrays(dtype, (2, 6, 32), cache, cache)
    starts, lengths = np.int32([0, 5]), np.int32([64, 41])
    assert_agrees(partial(attend, block_k=16, k_splits=2), *arrays, starts, lengths)


@slow
@pytest.mark.parametrize(
    ("dtype", "is_quantised"), [("float32", False), ("bfloat16", False), ("bfloat16", True)]
)
def test_paged_attention(dtype, is_quantised):
    q, k, v = random_arrays(dtype, (2, 6, 32), (2, 16, 8, 32), (2, 16, 8, 32), scale=0.5)
    scales = []
    if is_quantised:
        (k, k_scales), (v, v_scales) = quantize_to_int8(k), quantize_to_int8(v)
        scales = [k_scales[..., 0], v_scales[..., 0]]
    attend = partial(
        paged_attention.paged_attention,
        pages_per_compute_block=2,
        k_splits=2,
        attn_logits_soft_cap=5.0,
    )
    assert_agrees(attend, q, k, v, page_table(2, 8), np.int32([64, 37]), *scales)
