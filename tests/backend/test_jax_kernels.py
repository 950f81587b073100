"""Kernels that JAX ships for the TPU, imported as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import (
    flash_attention,
    matmul,
    megablox,
    paged_attention,
    ragged_paged_attention,
    splash_attention,
)

from tests.backend.support import emulated, normal


def softmax_attention(q, k, v, visible):
    scores = jnp.where(visible, jnp.einsum("...td,...sd->...ts", q, k), -jnp.inf)
    return jax.nn.softmax(scores) @ v


def causal_attention(q, k, v):
    return softmax_attention(q, k, v, np.tri(q.shape[-2], dtype=bool))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_matmul(dtype):
    x, y = ((normal(*shape) * 4).round().astype(dtype) for shape in ((512, 768), (768, 512)))
    result = emulated(
        lambda x, y: matmul.matmul(x, y, block_shape=(256, 512), out_dtype="float32"), x, y
    )
    np.testing.assert_array_equal(result, x.astype("f") @ y.astype("f"))


@pytest.mark.parametrize("block", [128, 512])
def test_causal_flash_attention(block):
    q, k, v = normal(3, 2, 3, 512, 128) / 2
    sizes = flash_attention.BlockSizes(block_q=block, block_k_major=block, block_k=128, block_b=1)
    result = emulated(
        lambda *x: flash_attention.flash_attention(*x, causal=True, block_sizes=sizes), q, k, v
    )
    np.testing.assert_allclose(result, causal_attention(q, k, v), atol=1e-5)


def test_flash_attentions_gradient():
    inputs = tuple(normal(3, 1, 2, 256, 128) / 2)

    def gradient(attend):
        return jax.grad(lambda x: (attend(*x) ** 2).sum())

    result = emulated(gradient(lambda *x: flash_attention.flash_attention(*x, causal=True)), inputs)
    np.testing.assert_allclose(result, gradient(causal_attention)(inputs), atol=1e-4)


@pytest.mark.parametrize(("depth", "width"), [(256, 256), (200, 300)])
def test_grouped_matmul_with_an_empty_group_and_its_gradient(depth, width):
    x, weights, sizes = (
        normal(384, depth),
        normal(4, depth, width) / 16,
        np.int32([100, 0, 200, 84]),
    )

    def with_gradient(multiply):
        def run(x, weights):
            y, backward = jax.vjp(lambda *operands: multiply(*operands, sizes), x, weights)
            return y, *backward(y)

        return run

    expected = with_gradient(jax.lax.ragged_dot)(x, weights)
    for actual, wanted in zip(
        emulated(with_gradient(megablox.gmm), x, weights), expected, strict=True
    ):
        np.testing.assert_allclose(actual, wanted, atol=2e-4, rtol=1e-5)


def test_splash_attention():
    q, k, v = normal(3, 2, 256, 128) / 2
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((256, 256))] * 2)
    result = emulated(splash_attention.make_splash_mha_single_device(mask).__call__, q, k, v)
    np.testing.assert_allclose(result, causal_attention(q, k, v), atol=1e-5)


def test_paged_attention():
    q, (k, v) = normal(3, 4, 128) / 8, normal(2, 1, 12, 16, 128).astype(jnp.bfloat16).astype("f")
    lengths, table = (
        np.int32([20, 64, 5]),
        np.int32(np.random.default_rng(0).permutation(12).reshape(3, 4)),
    )
    result = emulated(
        lambda *x: paged_attention.paged_attention(*x, pages_per_compute_block=2),
        q,
        k,
        v,
        lengths,
        table,
    )
    keys, values = (x[0, table].reshape(3, 64, 128) for x in (k, v))
    expected = softmax_attention(q, keys, values, np.arange(64) < lengths[:, None, None])
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_ragged_paged_attention():
    q, pages, table = (
        normal(32, 8, 128) / 8,
        normal(16, 16, 4, 128),
        jnp.arange(16).reshape(4, 4)[::-1],
    )
    arguments = (
        q,
        pages,
        jnp.array([20, 64, 9, 0]),
        table,
        jnp.array([0, 20, 21, 30, 30]),
        jnp.array([3]),
    )
    blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 8}
    result = emulated(
        lambda *x: ragged_paged_attention.ragged_paged_attention(*x, **blocks)[:30], *arguments
    )
    expected = ragged_paged_attention.ref_ragged_paged_attention(*arguments)
    np.testing.assert_allclose(result, expected, atol=1e-5)
