"""Refs of packed 4-bit integers, and refs that are bitcast."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from tests.backend.support import normal
from tests.backend.test_masks import checked, like


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_four_bit_blocks_are_unpacked_and_packed(dtype):
    def kernel(x_ref, wide_ref, narrow_ref, scratch_ref):
        scratch_ref[...] = x_ref[...]
        wide_ref[...] = scratch_ref[...].astype(jnp.float32)
        narrow_ref[:, :6] = x_ref[:, 2:8]
        narrow_ref[:, 6:] = (x_ref[:, 6:].astype(jnp.int32) + 3).astype(dtype)

    x = np.random.default_rng(0).integers(0, 16, (5, 42)).astype(dtype)
    block = pl.BlockSpec((3, 16), lambda i, j: (i, j))
    call = partial(
        pl.pallas_call,
        kernel,
        [like(x.astype("f")), like(x)],
        grid=(2, 3),
        in_specs=[block],
        out_specs=[block] * 2,
        scratch_shapes=[pltpu.VMEM((3, 16), dtype)],
    )
    (wide, narrow), program = checked(call(), x)
    padded = np.pad(x.astype(int), [(0, 0), (0, 6)]).reshape(5, 3, 16)
    expected = np.concatenate([padded[..., 2:8], padded[..., 6:] + 3], -1).reshape(5, 48)[:, :42]
    np.testing.assert_array_equal(wide, x.astype("f"))
    np.testing.assert_array_equal(narrow.astype(int), expected.astype(dtype).astype(int))
    assert program.operands[0].size == x.size // 2


@pytest.mark.parametrize("columns", [slice(1, 5), slice(0, 3), slice(0, 8, 2)])
def test_an_access_that_splits_a_byte_is_refused(columns):
    def kernel(x_ref, o_ref):
        o_ref[0] = x_ref[:, columns].astype(jnp.int32).sum()

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1,), jnp.int32))
    with pytest.raises(ascend.AscendError, match=r"stored in pairs.*even number"):
        ascend.compile(call, jax.ShapeDtypeStruct((4, 8), jnp.int4))


def test_a_bitcast_ref_packs_adjacent_rows_as_a_tpu_does():
    def kernel(x_ref, words_ref, bytes_ref, same_ref):
        words_ref[...] = x_ref.reshape(16, 8).bitcast(jnp.uint32)[1::2, :]
        bytes_ref[...] = x_ref.at[1].bitcast(jnp.int8)[3:9]
        same_ref.bitcast(jnp.bfloat16)[...] = x_ref[0]

    x = normal(2, 8, 8).astype(jnp.bfloat16)
    words = x.reshape(8, 2, 8).transpose(0, 2, 1).copy().view(np.uint32)[1::2, :, 0]
    bytes_ = x[1].view(np.int8).reshape(8, 8, 2).transpose(0, 2, 1).reshape(16, 8)[3:9]
    expected = words, bytes_, x[0].view(np.uint16)
    results, _ = checked(pl.pallas_call(kernel, list(map(like, expected))), x)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_a_store_through_a_bitcast_to_another_width_is_refused():
    def kernel(o_ref):
        o_ref.bitcast(jnp.uint32)[...] = jnp.zeros((1, 8), jnp.uint32)

    with pytest.raises(ascend.AscendError, match=r"can only be read.*pltpu.bitcast"):
        ascend.compile(pl.pallas_call(kernel, jax.ShapeDtypeStruct((2, 8), jnp.bfloat16)))
