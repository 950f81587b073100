"""The kernels that the timing model is held against are safe, and compute what they stand for."""

import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.validation.families import rebuild
from ascend_xla_backend.validation.rows import Row
from tests.backend.support import normal

GDN = "seqs=3 T=96 Hk=1 Hv=2 K=32 V=32", "fp16; gate fp32", "K3; chunk=32; 2 persistent blocks"
SMALL = {
    "gemm": (
        "gemm",
        "M=96 N=64 K=128",
        "fp16 in; fp32 out",
        "G1; 2x2 cores; base 32x32x16; L1 step 2",
    ),
    "add": ("add", "7x200", "fp32", "V1; 3 cores; tile 128; double buffer; no bank conflict"),
    "gelu": ("gelu", "8x64", "fp32", "G3 GELU alone; 2 cores; tile 64"),
    "attention": (
        "flash_attention",
        "heads=3 Sq=32 Skv=896 D=32 non-causal",
        "fp16",
        "F1; 2 cube cores; 32 query rows each; 32 keys per matmul; 64 per hand-off",
    ),
    "recurrent": (
        "kda_recurrent_ascendc",
        "B=2 T=5 Hk=2 Hv=4 K=16 V=32",
        "state fp32",
        "K4; 3 vector cores; 2-token windows",
    ),
    "kkt": ("gdn_pto_kkt", *GDN),
    "chunk_h": ("gdn_pto_chunk_h", *GDN),
    "solve_tril": ("gdn_pto_solve_tril", "seqs=1 T=384 H=1 K=128 V=128", "fp16", "K3; 2 blocks"),
    "ragged loads": (
        "load_gm_to_l1",
        "70x99",
        "fp16",
        "V2; 3 cores; tile 16x32; whole matrix twice",
    ),
    "rotated loads": (
        "load_gm_to_ub",
        "64x64",
        "fp16",
        "V2; 3 cores; tile 16x32; every core reads all, rotated order",
    ),
    "vadd": ("vadd", "64 elements, issued 3 times", "fp32", "V4; src0=0x0 src1=dst=0x10100"),
}


def small(name, **cells):
    kernel, *rest = SMALL[name]
    return rebuild(replace(Row(name, kernel, "910B3", *rest), **cells)).program


def run(name, *arrays, **cells):
    program = small(name, **cells)
    assert ascend.check(program) == []
    results = ascend.run(program, *arrays, shuffle=1)
    return [np.asarray(x, np.float64) for x in results]


def halves(*shape, seed=0, scale=1):
    return (normal(*shape, seed=seed) * scale).astype(np.float16)


@pytest.mark.parametrize("name", [name for name in SMALL if "loads" not in name])
def test_it_passes_the_checker(name):
    assert ascend.check(small(name)) == []


@pytest.mark.parametrize("name", ["ragged loads", "rotated loads"])
def test_a_benchmark_of_loads_lacks_only_the_barriers_between_them(name):
    """As in its source, each load overwrites the last, since nothing reads what they bring."""
    program = small(name)
    assert {x.kind for x in ascend.check(program)} == {"race"}
    ordered = re.sub(r"(?m)^( *)TLOAD", r"\1pipe_barrier MTE2\n\1TLOAD", str(program))
    assert ascend.check(ascend.parse(ordered)) == []


def test_gemm():
    a, b = halves(96, 128), halves(64, 128, seed=1)
    np.testing.assert_allclose(run("gemm", a, b)[0], a.astype(float) @ b.T, atol=1e-4)


def test_add_and_gelu():
    x, y = normal(7, 200), normal(7, 200, seed=1)
    np.testing.assert_array_equal(run("add", x, y)[0], x + y)
    x = normal(8, 64)
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(run("gelu", x)[0], expected, atol=1e-5)


def test_attention():
    q, k, v = halves(3, 32, 32), halves(3, 896, 32, seed=1), halves(3, 896, 32, seed=2)
    weights = np.exp(np.einsum("hqd,hkd->hqk", q.astype(float), k) / np.sqrt(32))
    expected = weights / weights.sum(-1, keepdims=True) @ v
    [o] = run("attention", *(x.reshape(-1, 32) for x in (q, k, v)))
    np.testing.assert_allclose(o.reshape(3, 32, 32), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("dim", "keys", "step"), [(64, 512, 128), (256, 512, 128), (128, 512, 256), (128, 128, 64)]
)
def test_attention_with_other_heads_and_matmuls(dim, keys, step):
    q, k, v = halves(128, dim), halves(keys, dim, seed=1), halves(keys, dim, seed=2)
    weights = np.exp(q.astype(float) @ k.T / np.sqrt(dim))
    cells = {"shape": f"Sq=128 Skv={keys} D={dim}", "schedule": f"F1; {step} keys per matmul"}
    [o] = run("attention", q, k, v, **cells)
    np.testing.assert_allclose(o, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-3)


@pytest.mark.parametrize(("key", "value"), [(16, 32), (128, 128), (128, 256)])
def test_the_recurrent_delta_rule(key, value):
    shapes = ((2, 5, 2, key), (2, 5, 2, key), (2, 5, 4, value))
    narrow = [(normal(*x, seed=n) / key**0.5).astype(jnp.bfloat16) for n, x in enumerate(shapes)]
    g, beta = -abs(normal(2, 5, 4, key, seed=3)), abs(normal(2, 5, 4, seed=4)) / 2
    state = normal(2, 4, key, value, seed=5)
    arrays = *(x.reshape(10, -1) for x in (*narrow, g, beta)), state.reshape(-1, value)
    o, final = run("recurrent", *arrays, shape=f"B=2 T=5 Hk=2 Hv=4 K={key} V={value}")
    q, k, v = (x.astype(float).repeat(4 // x.shape[2], 2) for x in narrow)
    for t in range(5):
        state = state * np.exp(g[:, t, :, :, None])
        delta = beta[:, t, :, None] * (v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * delta[:, :, None]
        expected = np.einsum("bhk,bhkv->bhv", q[:, t], state)
        np.testing.assert_allclose(o.reshape(2, 5, 4, value)[:, t], expected, atol=1e-2)
    np.testing.assert_allclose(final.reshape(state.shape), state, atol=1e-5)


at_each_chunk_and_dim = pytest.mark.parametrize(("chunk", "dim"), [(32, 32), (32, 64), (64, 32)])


def gates(chunk):
    """[head, chunk, token], summed within each chunk."""
    return np.cumsum(-abs(normal(2, 9, chunk, seed=7)) / 20, -1)


def sized(chunk, dim):
    shape = f"seqs=3 T={3 * chunk} Hk=1 Hv=2 K={dim} V={dim}"
    return {"shape": shape, "schedule": f"K3; chunk={chunk}; 2 persistent blocks"}


@at_each_chunk_and_dim
def test_kkt(chunk, dim):
    k, g, beta = (
        halves(9, chunk, dim, scale=0.2),
        gates(chunk),
        abs(halves(2, 9, chunk, seed=1)) / 4,
    )
    mask = np.tri(chunk, k=-1, dtype=np.float32)
    arrays = k.reshape(-1, dim), g.reshape(2, -1), beta.reshape(2, -1), mask
    [a] = run("kkt", *arrays, **sized(chunk, dim))
    decay = np.minimum(beta[..., None] * np.exp(g[..., None] - g[:, :, None]), 1) * mask
    expected = np.einsum("cid,cjd,hcij->cihj", k.astype(float), k, decay)
    np.testing.assert_allclose(a.reshape(9, chunk, 2, chunk), expected, atol=1e-3)


@at_each_chunk_and_dim
def test_chunk_h(chunk, dim):
    k, g = halves(9, chunk, dim, scale=0.2), gates(chunk)
    w, u = (halves(9, chunk, 2, dim, seed=n, scale=0.2) for n in (1, 2))
    arrays = *(x.reshape(9 * chunk, -1) for x in (k, w, u)), g.reshape(2, -1)
    v, snapshots = (x.reshape(9, -1, 2, dim) for x in run("chunk_h", *arrays, **sized(chunk, dim)))
    for head, n in np.ndindex(2, 9):
        if n % 3 == 0:
            state = np.zeros((dim, dim))
        np.testing.assert_allclose(snapshots[n, :, head], state, atol=2e-3)
        fresh, gate = u[n, :, head] - w[n, :, head] @ state, g[head, n]
        np.testing.assert_allclose(v[n, :, head], fresh, atol=2e-3)
        state = state * np.exp(gate[-1]) + (k[n].T * np.exp(gate[-1] - gate)) @ fresh


@pytest.mark.parametrize(
    ("name", "elements"), [("ragged loads", 2 * 70 * 99), ("rotated loads", 3 * 64 * 64)]
)
def test_loads_read_each_element_as_often_as_the_row_says(name, elements):
    assert ascend.profile(small(name)).traffic.loaded == 2 * elements
