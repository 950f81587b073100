"""Grouped-query attention on every backend and instruction set, against NumPy in float64."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LingError
from ling_jax.kernels.attention import reference
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.grouped_attention.api import attend_grouped
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import to_storage
from ling_jax.tuning.workloads import WORKLOADS
from tests.support import BACKENDS

SCALE = 0.2


@dataclass(frozen=True)
class Case:
    """A step whose pool is shuffled, and holds NaN wherever no sequence has written."""

    heads: int
    kv_heads: int
    width: int
    positions: tuple
    lengths: tuple
    stride: int | None = None
    dtype: str = "float32"
    ways: int = 1
    page: int = 16

    def arguments(self):
        rng, count = np.random.default_rng(0), len(self.lengths)
        positions, lengths = np.int32(self.positions), np.int32(self.lengths)
        index = np.arange(count, dtype=np.int32)
        starts = index * self.stride if self.stride else lengths.cumsum(dtype=np.int32) - lengths
        tokens = count * self.stride if self.stride else lengths.sum() + 2
        each = max(positions + lengths) // (self.page * self.ways) + 2
        table = rng.permutation(count * each).astype(np.int32).reshape(count, each)
        cache = rng.standard_normal((count, each * self.page, self.kv_heads, 2 * self.width))
        cache[self.key_positions(each) >= (positions + lengths)[:, None]] = np.nan
        pages = cache.reshape(-1, self.page, *cache.shape[2:])[table.ravel().argsort()]
        q = rng.standard_normal((tokens, self.heads, self.width))
        q, pages = (jnp.asarray(x.astype(jnp.dtype(self.dtype))) for x in (q, pages))
        return q, pages, Rows(starts, lengths, positions, index, self.stride), table

    def key_positions(self, pages):
        return (np.arange(pages)[:, None] * self.page * self.ways + np.arange(self.page)).ravel()

    def assert_right(self, function):
        q, pages, rows, table = self.arguments()
        output, log_sum = map(np.asarray, function(q, to_storage(pages), rows, table))
        assert output.dtype == log_sum.dtype == np.float32
        assert (output.shape, log_sum.shape) == (q.shape, q.shape[:2])
        q, pages = np.asarray(q, np.float64), np.asarray(pages, np.float64)
        limit = 1e-5 if self.dtype == "float32" else 1e-2
        is_real = np.zeros(len(q), bool)
        for row, start in enumerate(rows.starts):
            cache = np.concatenate(pages[table[row]]).repeat(self.heads // self.kv_heads, 1)
            for offset in range(rows.lengths[row]):
                token = start + offset
                is_real[token] = True
                seen = cache[self.key_positions(table.shape[1]) <= rows.positions[row] + offset]
                if not len(seen):
                    assert not output[token].any() and (log_sum[token] < -1e29).all()
                    continue
                keys, values = np.split(seen, 2, axis=-1)
                weights = np.exp(np.einsum("hd,shd->hs", q[token], keys) * SCALE)
                expected = np.einsum("hs,shd->hd", weights, values) / weights.sum(1)[:, None]
                np.testing.assert_allclose(output[token], expected, atol=limit)
                np.testing.assert_allclose(log_sum[token], np.log(weights.sum(1)), atol=1e-5)
        assert np.isfinite(output).all()
        return output[~is_real]

    def run_on(self, backend, schedule=None):
        options = {"scale": SCALE, "backend": backend, "schedule": schedule, "ways": self.ways}
        return self.assert_right(partial(attend_grouped, **options))


CASES = {
    "ragged": Case(9, 3, 24, (37, 0, 0, 15), (11, 1, 0, 30)),
    "decode": Case(9, 3, 64, (70, 0, 0, 15), (1, 1, 0, 1), stride=1, dtype="bfloat16"),
    "drafts": Case(2, 2, 80, (14, 40), (3, 2), stride=3),
    "dense": Case(16, 2, 16, (0, 0), (70, 9), stride=70, dtype="bfloat16"),
    "other ranks' pages": Case(3, 1, 32, (-20, -3, 90), (4, 9, 12), ways=3),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_each_head_attends_to_its_own_groups_past(case, backend):
    with ascend.emulate(shuffle=3) if backend == "ascend" else jax.named_scope(backend):
        CASES[case].run_on(backend)


@pytest.mark.parametrize(
    "case", [CASES["decode"], CASES["dense"], Case(4, 2, 16, (-20, -1, 90), (2, 2, 1), 2, ways=3)]
)
def test_the_reference_agrees(case):
    values = range(case.width, 2 * case.width)
    options = {"value_channels": values, "scale": SCALE, "ways": case.ways}
    case.assert_right(jax.jit(partial(reference.attend, **options)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(9, 3, 64), (2, 2, 80), (14, 2, 21)])
def test_the_native_kernel_over_tiles_and_split_contexts(
    heads, kv_heads, width, dtype, instruction_set
):
    positions, lengths = (1300, 0, 0, 1400, -2, 1210, 130), (1, 0, 1, 2, 5, 7, 40)
    case = Case(heads, kv_heads, width, positions, lengths, dtype=dtype, ways=2, page=40)
    padding = case.run_on("cpu")
    assert len(padding) == 2 and not padding.any()


@pytest.mark.parametrize(
    ("case", "schedule"),
    [("ragged", AttentionSchedule(12, pages=2)), ("decode", AttentionSchedule(pages=2, splits=2))],
)
def test_a_tiled_kernel_is_right_and_passes_the_checker(case, schedule):
    CASES[case].run_on("ascend", schedule)
    q, pages, rows, table = CASES[case].arguments()
    function = partial(attend_grouped, scale=SCALE, backend="ascend", schedule=schedule)
    [call] = ascend.record(function, q, to_storage(pages), rows, table)
    assert call.program.name == {"ragged": "gqa_prefill", "decode": "gqa_decode"}[case]
    # A padding row is left unwritten.
    assert {x.kind for x in ascend.check(call.program, call.operands)} <= {"unwritten"}


def shapes(tokens, heads, kv_heads, width):
    shaped = jax.ShapeDtypeStruct
    rows = Rows(*[shaped((4,), jnp.int32)] * 4, 1 if tokens == 4 else None)
    pages = shaped((2048, 128, kv_heads, 2 * width), jnp.uint16)
    return shaped((tokens, heads, width), jnp.bfloat16), pages, rows, shaped((4, 64), jnp.int32)


@pytest.mark.parametrize("shape", [(4, 9, 3, 64), (512, 32, 8, 128), (512, 2, 2, 80)])
def test_the_kernels_lower_for_tpu(shape):
    function = jax.jit(partial(attend_grouped, scale=SCALE, backend="pallas"))
    lowered = function.trace(*shapes(*shape)).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()


@pytest.mark.parametrize("backend", ["xla", "cpu", "ascend"])
@pytest.mark.parametrize("tokens", [4, 256])
def test_the_pool_is_not_copied(tokens, backend):
    """Without a TPU, `pallas` runs on JAX's interpreter, which copies every operand."""
    q, pages, rows, table = shapes(tokens, 9, 3, 64)
    compiled = attend_grouped.lower(q, pages, rows, table, SCALE, backend).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pages.size * 2 / 16


@pytest.mark.parametrize("is_latent", [False, True])
def test_the_xla_backend_has_the_gradients_of_dense_attention(is_latent):
    rng, index = np.random.default_rng(0), np.arange(2, dtype=np.int32)
    q = rng.standard_normal((24, 4, 8), np.float32)
    pages = rng.standard_normal((2, 12, 8) if is_latent else (2, 12, 2, 16), np.float32)
    rows, table = Rows(12 * index, np.int32([12, 12]), 0 * index, index, 12), index[:, None]

    def paged(q, pages):
        if is_latent:
            return attend(q, pages, rows, table, 8, SCALE, "xla")[0]
        return attend_grouped(q, pages, rows, table, SCALE, "xla")[0]

    def dense(q, pages):
        keys, values = [pages[:, :, None]] * 2 if is_latent else jnp.split(pages, 2, axis=-1)
        queries = q.reshape(2, 12, 4, 8)
        return jax.nn.dot_product_attention(queries, keys, values, scale=SCALE, is_causal=True)

    def gradients(function):
        return jax.jit(jax.grad(lambda *x: jnp.sin(function(*x)).sum(), (0, 1)))(q, pages)

    for actual, expected in zip(gradients(paged), gradients(dense), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_ragged_batch_has_no_gradient():
    q, *others = CASES["ragged"].arguments()
    with pytest.raises(LingError, match="cannot be differentiated over a ragged batch"):
        jax.grad(lambda q: attend_grouped(q, *others, SCALE, "xla")[0].sum())(q)


def test_pages_that_do_not_suit_the_queries_are_refused():
    with pytest.raises(LingError, match="where kv_heads divides 9"):
        attend_grouped.lower(*shapes(4, 9, 2, 64), SCALE, "cpu")


@pytest.mark.parametrize("kernel", ["gqa_prefill", "gqa_decode"])
def test_a_tuning_key_names_the_workload_that_has_it(kernel):
    shape = {"tokens": 8, "heads": 9, "kv_heads": 3, "width": 64, "page": 32, "dtype": "float32"}
    workload = WORKLOADS[kernel](**shape)
    assert (workload.kernel, workload.shape) == (kernel, shape)
