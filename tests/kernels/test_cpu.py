"""The native kernels on each instruction set, against NumPy in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ling_jax import LingError, kernels
from ling_jax.kernels.activation import Situ, SwiGlu
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.delta_rule.reference import recurrence
from ling_jax.kernels.dense.api import project, project_all, project_heads
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.norm import rms_norm
from ling_jax.kernels.rotary import rotate
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import Weight, interleave, storage_dtype
from tests.quantised import random_matrix
from tests.support import relative_error
from tests.w8a8 import SCHEMES, Int8Matrix

pytestmark = pytest.mark.usefixtures("instruction_set")
FORMATS = ["float32", "bfloat16", "fp8", "mxfp4", "int8", "int4"]
F32, BF16 = jnp.dtype("float32"), jnp.dtype("bfloat16")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def in_panels(format, *shape, seed=0, **options):
    """A Weight, and the values that it stands for."""
    data, scales, block, values = random_matrix(format, shape, seed, **options)
    data, scales = jax.tree.map(lambda x: x.view(storage_dtype(x.dtype)).copy(), (data, scales))
    interleave(data, scales, block)
    return Weight(data, scales, format, block=block, in_panels=True), values


def limit(format, dtype):
    """Activations are exact, or have 8 bits, or have 8 beside the largest of their group."""
    return 2e-6 if dtype == F32 else 1e-2 if format in ("int4", "mxfp4") else 3e-3


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("format", FORMATS)
def test_a_product_is_right_and_each_row_is_as_it_would_be_alone(format, dtype):
    weight, values = in_panels(format, 176, 288)
    x = normal(199, 288)
    x[3], x[4, 7], x[5] = 0, np.nan, 1e4 * np.sign(values[0])  # the last fills every integer sum
    whole = np.asarray(project(x, weight, dtype, "cpu"))
    assert not whole[3].any() and np.isnan(whole[4]).all()
    for rows in (slice(5, 6), slice(6, None)):
        assert relative_error(whole[rows], x[rows] @ values.T) < limit(format, dtype)
    for count in (1, 2, 3, 4, 11):
        np.testing.assert_array_equal(project(x[-count:], weight, dtype, "cpu"), whole[-count:])


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_is_decoded_exactly_and_panels_can_be_undone(format):
    weight, values = in_panels(format, 144, 160)
    np.testing.assert_array_equal(project(np.eye(160, dtype="f"), weight, F32, "cpu").T, values)
    np.testing.assert_array_equal(np.float32(weight.dequantised()), values)


def test_float32_scales_for_wider_groups():
    weight, values = in_panels("int4", 32, 256, group=128, scale_dtype=np.float32)
    x = normal(7, 256)
    for dtype in (F32, BF16):
        assert relative_error(project(x, weight, dtype, "cpu"), x @ values.T) < limit("int4", dtype)


def interleaved(weight):
    interleave(weight.data, weight.scales, weight.block)
    return replace(weight, in_panels=True)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_w8a8_is_the_product_of_its_integers_whatever_the_batch(scheme):
    values = normal(176, 288, seed=1)
    values[0] = np.sign(values[0])
    matrix = Int8Matrix.of(values, scheme)
    weight = interleaved(matrix.as_weight())
    x = normal(50, 288)
    x[3] = 0
    x[5] = 1e4 * values[0]  # this fills every integer sum
    whole = np.asarray(project(x, weight, F32, "cpu"))
    expected = matrix(x)
    assert (abs(whole - expected) <= 5e-6 * abs(expected).max(1, keepdims=True)).all()
    np.testing.assert_array_equal(project(x[-1:], weight, F32, "cpu"), whole[-1:])


def test_w8a8_experts_quantise_their_hidden_values_too():
    shapes = (64, 32), (64, 32), (32, 64)
    gate, up, down = (Int8Matrix.of(normal(*x, seed=n) / 4) for n, x in enumerate(shapes))
    stacks = [
        jax.tree.map(lambda x: np.stack([0 * x, x]), interleaved(matrix.as_weight()))
        for matrix in (gate, up, down)
    ]
    x = normal(7, 32, seed=5)
    hidden = gate(x) / (1 + np.exp(-gate(x))) * up(x)
    assert down.tie_distance(hidden) > 1e-4
    found = mix_experts(
        x, np.ones((7, 1), "i4"), np.ones((7, 1), "f"), stacks, SwiGlu(), BF16, "cpu"
    )
    assert relative_error(found, down(hidden)) < 2e-6


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_one_scale_for_a_whole_row_of_any_length(format):
    data, *_ = random_matrix(format, (32, 96))
    weight = Weight(data, abs(normal(32, 1)), format, block=(1, 96))
    codes = data.view(jnp.float8_e4m3fn if format == "fp8" else np.int8).astype("f")
    expected = codes * weight.scales
    found = project(np.eye(96, dtype="f"), interleaved(weight), F32, "cpu")
    np.testing.assert_array_equal(found.T, expected)


def test_matrices_of_any_formats_share_their_inputs():
    shapes = ("int4", 48), ("bfloat16", 16), ("int4", 2048)
    weights, values = zip(*(in_panels(x, n, 64, seed=n) for x, n in shapes), strict=True)
    x, odd = normal(3, 64), normal(5, 64, seed=1)
    results = project_all(x, [*weights, Weight(odd)], F32, "cpu")
    for result, matrix in zip(results, (*values, odd), strict=True):
        assert relative_error(result, x @ np.float64(matrix).T) < 2e-6


@pytest.mark.parametrize("up_cap", [25, None])
def test_situ_caps_small_and_large_values_to_float32s_precision(up_cap):
    (gate, gates), (up, ups), (down, downs) = (
        in_panels("bfloat16", 1, 32, 32, seed=seed) for seed in range(3)
    )
    x = normal(6, 32) * np.float32([[1e-4], [1e-2], [1], [3], [30], [1e3]])
    g, u = np.float64(x) @ gates[0].T, np.float64(x) @ ups[0].T
    capped = up_cap * np.tanh(u / up_cap) if up_cap else u
    expected = (4 * np.tanh(g / 4) * (1 + np.tanh(g / 2)) / 2 * capped) @ downs[0].T
    route = np.zeros((6, 1), "i4"), np.ones((6, 1), "f")
    found = mix_experts(x, *route, (gate, up, down), Situ(4, up_cap), F32, "cpu")
    assert max(map(relative_error, found, expected)) < 1e-5


@pytest.mark.parametrize(
    ("formats", "dtype"), [(("bfloat16", "fp8"), F32), (("int4", "int8"), BF16)]
)
def test_experts(formats, dtype):
    gate, gates = in_panels(formats[0], 5, 160, 96, seed=1)
    up, ups = in_panels(formats[0], 5, 160, 96, seed=2)
    down, downs = in_panels(formats[1], 5, 96, 160, seed=3)
    x, weights = normal(70, 96), abs(normal(70, 3, seed=4))
    chosen = np.random.default_rng(0).choice([0, 1, 1, 1, 3, 4, 5], (70, 3)).astype(np.int32)
    chosen[9] = 5
    expected = np.zeros(x.shape)
    for (token, choice), e in np.ndenumerate(chosen):
        if e < 5:
            opening = gates[e] @ x[token]
            hidden = np.minimum(opening / (1 + np.exp(-opening)), 1) * (ups[e] @ x[token]).clip(
                -1, 1
            )
            expected[token] += weights[token, choice] * downs[e] @ hidden

    def run(rows):
        return mix_experts(
            x[rows], chosen[rows], weights[rows], (gate, up, down), SwiGlu(1.0), dtype, "cpu"
        )

    whole = run(slice(None))
    assert relative_error(whole, expected) < 2 * limit(formats[0], dtype)
    for rows in (slice(0, 1), slice(9, 10)):
        np.testing.assert_array_equal(run(rows), whole[rows])


@pytest.mark.parametrize(("key", "value"), [(128, 128), (5, 3), (24, 72)])
def test_kda_at_any_width_and_for_any_gate(key, value):
    q, k, g = normal(3, 3, 70, 2, key)
    v, beta, state = normal(3, 70, 2, value), abs(normal(3, 70, 2)) / 4, normal(3, 2, key, value)
    inputs = q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -(g**6), beta
    lengths = np.array([70, 0, 33])
    results = kernels.kda(*inputs, state, lengths, lower_bound=None, backend="cpu")
    for actual, expected in zip(results, recurrence(*inputs, state, lengths), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("heads", [1, 3, 20])
def test_attention_over_tiles_and_split_contexts(heads):
    positions, lengths = np.int32([700, 0, 0, 130]), np.int32([2, 0, 1, 40])
    rows = Rows(lengths.cumsum(dtype=np.int32) - lengths, lengths, positions, np.arange(4))
    latents, q = normal(4, 768, 21), normal(45, heads, 21, seed=1)
    latents[np.arange(768) >= (positions + lengths)[:, None]] = np.nan
    table = np.random.default_rng(0).permutation(48).astype(np.int32)
    pages = latents.reshape(48, 64, 21)[table.argsort()]
    output, log_sum = attend(q, pages, rows, table.reshape(4, 12), 13, 0.5, "cpu")
    for row, start in enumerate(rows.starts):
        for offset in range(lengths[row]):
            seen = np.float64(latents[row, : positions[row] + offset + 1])
            weights = np.exp(q[start + offset] @ seen.T * 0.5)
            expected = weights @ seen[:, :13] / weights.sum(1, keepdims=True)
            np.testing.assert_allclose(output[start + offset], expected, atol=1e-5)
            np.testing.assert_allclose(log_sum[start + offset], np.log(weights.sum(1)), atol=1e-5)
    assert not np.asarray(output[43:]).any()
    with pytest.raises(Exception, match="outside its arrays"):
        attend(q, pages, rows, table.reshape(4, 12) + 40, 13, 0.5, "cpu")[0].block_until_ready()


@pytest.mark.parametrize("stored", [F32, BF16])
def test_products_by_head(stored):
    matrices = normal(3, 17, 37).astype(stored)
    weight = Weight(matrices.reshape(-1, 37).view(np.uint16 if stored == BF16 else F32))
    for x, equation in ((normal(2, 3, 10), "thr,hrc->thc"), (normal(2, 3, 37), "thc,hrc->thr")):
        actual = project_heads(x, weight, range(5, 15), F32, "cpu", sums_rows=x.shape[2] == 10)
        assert relative_error(actual, np.einsum(equation, x, np.float64(matrices[:, 5:15]))) < 1e-6


@pytest.mark.parametrize("shape", [(1, 576), (700, 3, 37), (2, 20000)])
def test_rms_norm(shape):
    x, weight = normal(*shape) / 10, normal(shape[-1], seed=1)
    expected = x / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + 0.01) * weight
    np.testing.assert_allclose(rms_norm(x, weight, 0.01, "cpu"), expected, rtol=2e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("tokens", "pairs"), [(1, 32), (700, 19)])
def test_a_rotation_is_a_product_of_complex_numbers(tokens, pairs, interleaved):
    def as_complex(x):
        x = np.float64(x)
        real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
        return real + 1j * imaginary

    x, angles = normal(tokens, 3, 2 * pairs), normal(tokens, pairs, seed=1)
    rotated = rotate(x, np.cos(angles), np.sin(angles), interleaved, "cpu")
    expected = as_complex(x) * np.exp(1j * angles[:, None])
    np.testing.assert_allclose(as_complex(rotated), expected, atol=1e-6)


def test_an_instruction_set_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setenv("LING_CPU_ISA", "amx")
    with pytest.raises(LingError, match="LING_CPU_ISA is 'amx', but this processor has portable"):
        kernels.kda(*[normal(1, 1, 1, 4)] * 3, -np.ones((1, 1, 1, 4)), np.ones((1, 1, 1)))
