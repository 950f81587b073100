"""Each function, inside a kernel, against the same function run by XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from tests.backend.support import as_kernel, emulated, normal

X = np.round(normal(6, 70) * 4)  # with ties
X[1, 5:] = -np.inf
INDICES = np.int32([5, 0, -1, 3, 3])


def larger(a, b):
    return jax.tree.map(lambda x, y: jnp.where(a[0] > b[0], x, y), a, b)


FUNCTIONS = {
    "top_k values": lambda x, i: lax.top_k(x, 9)[0],
    "top_k indices": lambda x, i: lax.top_k(x + 0.5, 9)[1],
    "top_k of integers": lambda x, i: jnp.stack(lax.top_k(i * (2**24 + 1), 4)),
    "argmax": lambda x, i: jnp.argmax(x, 1) * 100 + jnp.argmin(x, 1),
    "argmax of NaN": lambda x, i: jnp.argmax(jnp.sqrt(x), 0),
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[:, i],
    "rows past the end": lambda x, i: jnp.take(x, 2 * i, axis=0, fill_value=7),
    "along an axis": lambda x, i: jnp.take_along_axis(x[:5], i[:, None] + 9, 1),
    "dynamic slice": lambda x, i: lax.dynamic_slice(x, (i[0], i[3]), (2, 11)),
    "dynamic update": lambda x, i: lax.dynamic_update_slice(x, x[:2, :5], (i[3], i[0])),
    "strided slice": lambda x, i: lax.slice(x, (1, 2), (6, 70), (2, 3)),
    "cumsum": lambda x, i: jnp.cumsum(x, 1) + lax.cummax(x, 0, reverse=True),
    "flip and roll": lambda x, i: jnp.roll(x[::-1], 3, 1),
    "split and tile": lambda x, i: jnp.tile(jnp.split(x, 2, 1)[1], (2, 2)),
    "any and all": lambda x, i: (x > 8).any(1) ^ (x > -9).all(1),
    "infinities compare": lambda x, i: (x[1] == x) * 1 + (x <= x[1]) * 2 + (x[:, 6:7] != x) * 4,
    "bitcast": lambda x, i: lax.bitcast_convert_type(x, jnp.int32) >> 23,
    "switch": lambda x, i: lax.switch(i[3] - 1, [jnp.abs, jnp.negative, jnp.square], x),
    "scan": lambda x, i: lax.scan(lambda c, r: (jnp.maximum(c, r), c), x[0], x, reverse=True)[1],
    "empty pieces": lambda x, i: jnp.roll(x, 0, 1) + x[:0].sum(0) + x[:, :0] @ x[:0],
    "diagonal": lambda x, i: jnp.diag(x[:, 9:15]),
    "labels": lambda x, i: jax.device_put(checkpoint_name(x, "x")),
    "einshape": lambda x, i: pltpu.einshape("a(bc)->(ba)c", x, b=7),
    "any reduction": lambda x, i: lax.reduce(x[2:], 0.0, lambda a, b: a + b + 0, (1, 0))[None],
    "a reduction of pairs": lambda x, i: lax.reduce((x, x * 2), (-np.inf, 0.0), larger, (1,))[1],
    "product": lambda x, i: x[2:, :5].prod(1),
    "logical shift": lambda x, i: lax.shift_right_logical(i - 3, 4),
    "associative scan": lambda x, i: lax.associative_scan(jnp.maximum, x[:, :7], axis=1),
    "one_hot": lambda x, i: jax.nn.one_hot(i, 6),
    "outer and inner": lambda x, i: jnp.outer(x[0], x[2]) @ x[3] + x[4] @ x[5],
    "scalars": lambda x, i: x * (jnp.exp(x[0, 0] * 0) + i[0] // 2 % 2) - (x[0, 1] > i[1]),
    "matmul if the data says": lambda x, i: lax.while_loop(
        lambda m: m.max() < 1e3, lambda m: m @ m + 1, abs(x[2:, :4])
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_kernel_gives_what_xla_gives(name):
    function = FUNCTIONS[name]
    np.testing.assert_array_equal(
        emulated(as_kernel(function), X, INDICES), jax.jit(function)(X, INDICES)
    )
    [program] = ascend.compile(as_kernel(function), X, INDICES)
    assert not [x for x in ascend.check(program, [X, INDICES]) if x.severity != "unproved"]


def test_a_running_log_sum_exp_does_not_overflow():
    found = emulated(as_kernel(lambda x: lax.cumlogsumexp(x, 1)), X * 50)
    np.testing.assert_allclose(found, np.logaddexp.accumulate(X * 50, 1), 1e-6, 1e-6)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "uint16"])
def test_the_high_half_of_a_product_is_exact(dtype):
    x, y = np.random.default_rng(0).integers(0, 2**32, (2, 200)).astype(dtype)
    expected = [int(a) * int(b) >> 8 * x.itemsize for a, b in zip(x, y, strict=True)]
    assert emulated(as_kernel(lax.mulhi), x, y).tolist() == expected


@pytest.mark.parametrize(("wide", "narrow"), [("float32", "bfloat16"), ("int32", "int8")])
def test_elements_are_packed_into_words_from_the_lowest_bits_up(wide, narrow):
    def function(x):
        words = pltpu.pack_elementwise(list(x), packed_dtype=jnp.dtype(narrow))
        types = {"packed_dtype": jnp.dtype(narrow), "unpacked_dtype": jnp.dtype(wide)}
        return words, pltpu.unpack_elementwise(words, index=1, **types)

    x = (normal(4 // jnp.dtype(narrow).itemsize, 3, 20) * 200).astype(wide)
    words, second = emulated(as_kernel(function), x)
    narrowed = np.moveaxis(x, 0, -1).astype(jnp.dtype(narrow), order="C")
    np.testing.assert_array_equal(words, narrowed.view(np.uint32)[..., 0])
    np.testing.assert_array_equal(second, narrowed[..., 1].astype(wide))


def test_a_debug_check_is_skipped_while_checks_are_off_and_refused_while_they_are_on():
    def function(x):
        pl.debug_check(x[0, 0] > 100, "too small")
        return x

    np.testing.assert_array_equal(emulated(as_kernel(function), X), X)
    with pl.enable_debug_checks(True), pytest.raises(ascend.AscendError, match="failed check"):
        ascend.compile(as_kernel(function), X)


def test_gelu_is_accurate_in_both_tails():
    x, gelu = np.linspace(-9, 9, 2000, dtype="f"), lambda x: jax.nn.gelu(x, approximate=False)
    np.testing.assert_allclose(emulated(as_kernel(gelu), x), gelu(x), rtol=2e-5)


def test_a_ref_can_be_indexed_by_a_scalar_or_an_array_from_either_end():
    def kernel(x_ref, i_ref, o_ref):
        o_ref[...] = x_ref[i_ref[...], :] + x_ref[pl.ds(i_ref[3], 1), :]
        o_ref[-2] = x_ref[i_ref[2]] + x_ref[-4, -1]

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((5, 70), X.dtype))
    expected = X[INDICES] + X[3]
    expected[-2] = X[-1] + X[-4, -1]
    np.testing.assert_array_equal(emulated(call, X, INDICES), expected)


def test_a_callback_warns_that_it_is_not_run():
    with pytest.warns(UserWarning, match=r"test_primitives.py:\d+: .*runs no callback"):
        ascend.compile(as_kernel(lambda x: jax.debug.callback(print, x[0, 0]) or x), X)


def test_copies_from_main_memory_into_scoped_scratch():
    def kernel(x_ref, o_ref):
        def scoped(rows, done):
            copy = pltpu.make_async_copy(x_ref.at[pl.ds(2 * pl.program_id(0), 2)], rows, done)
            copy.start()
            copy.wait()
            o_ref[...] = pltpu.roll(rows[...], pl.program_id(0), 1)

        pl.run_scoped(scoped, pltpu.VMEM((2, 70), X.dtype), pltpu.SemaphoreType.DMA)

    specs = {
        "in_specs": [pl.BlockSpec(memory_space=pl.ANY)],
        "out_specs": pl.BlockSpec((2, 70), lambda i: (i, 0)),
    }
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), grid=(3,), **specs)
    np.testing.assert_array_equal(
        emulated(call, X), [np.roll(X[row], row // 2) for row in range(6)]
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: lax.digamma(x), "`digamma`: .*no rule for this primitive"),
        (lambda x, i: x.astype(jnp.complex64).real, "`convert_element_type`: .*no complex64"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_primitive_and_line(function, message):
    with pytest.raises(ascend.AscendError, match=rf"test_primitives.py:\d+: {message}"):
        ascend.compile(as_kernel(function), X, INDICES)
