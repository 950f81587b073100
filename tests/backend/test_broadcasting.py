"""Every rule that combines operands broadcasts them, as Pallas's interpreter does."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.pallas import primitives
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from tests.backend.support import normal

SHAPE = (2, 3, 8)
SMALLER = [(), (8,), (3, 1), (1, 8), (3, 8), (2, 1, 1), (1, 3, 1), (2, 1, 8)]


def on_ascend(function, *arrays):
    with ascend.emulate(shuffle=0):
        return jax.jit(function)(*arrays)


def assert_equals_the_interpreter(kernel, shape, *arrays):
    call = partial(pl.pallas_call, kernel, jax.ShapeDtypeStruct(shape, jnp.float32))
    expected = call(interpret=True)(*arrays)
    np.testing.assert_allclose(on_ascend(call(), *arrays), expected, rtol=1e-5)


def corner(x, shape):
    """The first elements of `x`, in a shape that broadcasts to its own."""
    return x[(0,) * (x.ndim - len(shape)) + tuple(map(slice, shape))]


def test_a_mask_of_rows_stores_whole_rows():
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.zeros_like(o_ref)
        pltpu.store(o_ref, x_ref[...], mask=(jnp.arange(8) < 6)[:, None])

    assert_equals_the_interpreter(kernel, (8, 8), normal(8, 8))


def test_a_masked_swap_broadcasts_its_mask():
    def kernel(x_ref, o_ref):
        x = x_ref[...]
        for n, shape in enumerate(SMALLER):
            o_ref[0, n] = -x
            index = pl.ds(0, 1), pl.ds(n, 1)
            old = primitives.swap(o_ref, index, x[None, None], mask=corner(x, shape) > 0)
            o_ref[1, n] = old[0, 0]

    assert_equals_the_interpreter(kernel, (2, len(SMALLER), *SHAPE), normal(*SHAPE))


def test_a_masked_load_broadcasts_its_mask_and_its_other_value():
    shapes = list(zip(SMALLER, reversed(SMALLER), strict=True))

    def kernel(x_ref, o_ref):
        x = x_ref[...]
        for n, (mask, other) in enumerate(shapes):
            o_ref[n] = primitives.load(
                x_ref, ..., mask=corner(x, mask) < 0, other=corner(x, other) + 9
            )
        o_ref[len(shapes)] = primitives.load(x_ref, ..., mask=x[0, 0].astype(int), other=7)

    assert_equals_the_interpreter(kernel, (len(shapes) + 1, *SHAPE), normal(*SHAPE))


@pytest.mark.parametrize(
    "combine",
    [
        lax.sub,
        lambda a, b: lax.ge(a, b).astype("f"),
        lambda a, b: lax.pow(abs(a), b),
        lambda a, b: lax.rem((a * 99).astype(int), (b * b).astype(int) + 3).astype("f"),
        lambda a, b: lax.bitwise_xor(a > 0, b > 0).astype("f"),
    ],
    ids=["sub", "ge", "pow", "rem", "xor"],
)
def test_an_elementwise_primitive_broadcasts_both_operands(combine):
    pairs = list(product([(), (2, 1, 8)], [(1, 3, 1), (2, 1, 1)]))

    def kernel(x_ref, o_ref):
        for n, (a, b) in enumerate(pairs):
            result = combine(corner(x_ref[...], a), corner(x_ref[...] + 0.5, b))
            o_ref[n] = jnp.broadcast_to(result, SHAPE)

    assert_equals_the_interpreter(kernel, (len(pairs), *SHAPE), normal(*SHAPE))


def test_an_operand_that_does_not_broadcast_is_refused():
    def kernel(x_ref, o_ref):
        pltpu.store(o_ref, x_ref[:1], mask=x_ref[...] > 0)

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 8), "f"))
    with pytest.raises(ascend.AscendError, match=r"\(4, 8\) does not broadcast to \(1, 8\)"):
        ascend.compile(call, normal(4, 8))


def test_jaxs_gpu_attention_equals_the_interpreter():
    attention = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")
    q, k, v = normal(3, 1, 32, 2, 16)
    mha = partial(attention.mha, segment_ids=None, block_sizes=attention.BlockSizes(16, 16))
    np.testing.assert_allclose(on_ascend(mha, q, k, v), mha(q, k, v, interpret=True), atol=1e-5)


def test_jaxs_gpu_decode_attention_equals_the_interpreter():
    decode_attention = pytest.importorskip("jax.experimental.pallas.ops.gpu.decode_attention")
    q = normal(1, 32, 16)
    k, v = normal(2, 1, 64, 2, 16, seed=1)
    gqa = partial(decode_attention.gqa, block_k=16, k_splits=2)
    np.testing.assert_allclose(on_ascend(gqa, q, k, v), gqa(q, k, v, interpret=True), atol=1e-5)
