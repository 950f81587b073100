"""Masks and index arrays: a masked lane is neither read nor written."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as plgpu

import ascend_xla_backend as ascend
from ascend_xla_backend.program.control import For, operands_of, walk
from ascend_xla_backend.program.memory import Window
from tests.backend.support import emulated, normal

PARALLEL = pltpu.CompilerParams(dimension_semantics=["parallel"])


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def checked(call, *arrays):
    """The result on the emulator, and the Program, which the checker has found safe."""
    [program] = ascend.compile(call, *arrays)
    assert not [str(x) for x in ascend.check(program) if x.severity != "unproved"]
    return emulated(call, *arrays), program


def loops_in(program):
    return sum(isinstance(x, For) for x in walk(program.vector))


def margins_in(program):
    windows = (x for statement in walk(program.vector) for x in operands_of(statement))
    return [margin for x in windows if isinstance(x, Window) for margin in x.margins]


@pytest.mark.parametrize("by_arrays", [False, True])
def test_a_window_wider_than_its_array_touches_only_its_own_columns(by_arrays):
    def kernel(x_ref, o_ref):
        rows = pl.program_id(0) * 16 + jnp.arange(16)
        columns = jnp.arange(32)
        index = pl.ds(pl.program_id(0) * 16, 16), pl.ds(pl.program_id(0) * 0, 32)
        index = (rows[:, None], columns[None]) if by_arrays else index
        mask = (rows < 60)[:, None] & (columns < 20)[None]
        x = plgpu.load(x_ref.at[index], mask=mask, other=1.0)
        plgpu.store(o_ref.at[index], x + x.sum(1, keepdims=True), mask=mask)

    x = normal(60, 20)
    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(kernel, like(x), grid=(4,), out_specs=anywhere, compiler_params=PARALLEL)
    result, program = checked(call, x)
    np.testing.assert_allclose(result, x + x.sum(1, keepdims=True) + 12, atol=1e-5)
    assert program.groups > 1 and loops_in(program) <= 1


def masks(row, column, n, x):
    return [
        column < n,
        (column >= n) & (row <= 4),
        ~(3 * column > n + 9) & (row > n - 3),
        row == n,
        (n > 2) & (column > 1),
        (n < 2) & (column > 1),
        column % 2 == 0,
        row + n >= column,
        (x[:, :1] > 0) & (column < 7),
        x > 0,
        column <= n + (2**31 - 5),
        column * 1103515245 + n > 0,
        (column - n).astype(np.uint32) < 3,
        2 * row - n < column,
    ]


@pytest.mark.parametrize("in_scratch", [False, True])
def test_each_form_of_mask_selects_its_own_lanes(in_scratch):
    def kernel(n_ref, x_ref, stored_ref, loaded_ref, scratch_ref):
        x = x_ref[...]
        row, column = (lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (0, 1))
        for number, mask in enumerate(masks(row, column, n_ref[0], x)):
            target = scratch_ref if in_scratch else stored_ref.at[number]
            target[...] = -x
            plgpu.store(target, x, mask=mask)
            loaded_ref[number] = plgpu.load(target, mask=mask, other=9.0)
            stored_ref[number] = target[...]

    x = normal(6, 10)
    expected = np.stack(masks(*np.indices(x.shape, np.int32), np.int32(4), x))
    out = [like(expected * x)] * 2
    call = pl.pallas_call(kernel, out, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)])
    (stored, loaded), _ = checked(call, np.array([4], np.int32), x)
    np.testing.assert_array_equal(stored, np.where(expected, x, -x))
    np.testing.assert_array_equal(loaded, np.where(expected, x, 9))


def test_a_halo_is_masked_at_both_ends_of_its_array():
    def kernel(x_ref, o_ref):
        here = pl.program_id(0) * 8 + jnp.arange(8)
        near = (here - 2, here + 3)
        left, right = (plgpu.load(x_ref.at[i], mask=(i >= 0) & (i < 21), other=0.0) for i in near)
        odd = plgpu.load(x_ref.at[here], mask=(here < 21) & (here % 2 == 1), other=0.0)
        plgpu.store(o_ref.at[here], left + right + odd, mask=here < 21)

    x = normal(21)
    result, _ = checked(pl.pallas_call(kernel, like(x), grid=(3,)), x)
    padded = np.pad(x, (2, 3))
    np.testing.assert_allclose(result, padded[:21] + padded[5:] + x * (np.arange(21) % 2), 1e-6)


def test_steps_may_share_rows_of_which_their_masks_take_different_lanes():
    def kernel(x_ref, o_ref):
        is_even = jnp.arange(8) % 2 == 0
        for step, mask in enumerate([is_even, ~is_even]):
            store = partial(plgpu.store, o_ref, x_ref[...] + step, mask=mask[None])
            pl.when(pl.program_id(0) == step)(store)

    x = normal(4, 8)
    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(kernel, like(x), grid=(2,), out_specs=anywhere, compiler_params=PARALLEL)
    np.testing.assert_array_equal(checked(call, x)[0], x + np.arange(8, dtype="f") % 2)


def indexings(i, n):
    ramp = jnp.arange(4)
    return [
        (i,),
        (slice(1, 3), i),
        (i, slice(None), i[::-1]),
        (1, i[:, None], 2 * ramp[None]),
        (ramp + n - 3,),  # inside
        (ramp + n,),  # past the end
        (0, ramp - n),  # from the end
        (2, ramp[None], ramp[:, None]),
        (2, ramp, ramp),
        (3, 1, ramp[:2, None] * 4 + ramp[None]),
    ]


def test_index_arrays_mean_what_they_do_in_jax():
    x = normal(6, 5, 8)
    i = np.array([3, -1, 0, 9], np.int32)
    loads = [jnp.asarray(x)[index] for index in indexings(i, 4)]
    stores = [jnp.asarray(x).at[at].set(-x1) for at, x1 in zip(indexings(i, 4), loads, strict=True)]

    def kernel(i_ref, x_ref, stored_ref, *loaded_refs):
        for number, index in enumerate(indexings(i_ref[...], i_ref[0] + 1)):
            stored_ref[number] = x_ref[...]
            loaded_refs[number][...] = x_ref[index]
            stored_ref.at[number][index] = -x_ref[index]

    call = pl.pallas_call(kernel, [like(np.stack(stores)), *map(like, loads)])
    (stored, *loaded), _ = checked(call, i, x)
    np.testing.assert_array_equal(stored, stores)
    for result, expected in zip(loaded, loads, strict=True):
        np.testing.assert_array_equal(result, expected)


def test_rows_are_added_and_swapped_by_an_index_array_under_a_mask():
    def kernel(i_ref, x_ref, sum_ref, set_ref):
        i = i_ref[...]
        sum_ref[...] = set_ref[...] = jnp.ones_like(sum_ref)
        jax.ref.addupdate(sum_ref, i, x_ref[...])
        mask = (i != 0)[:, None] & (jnp.arange(8) < 5)[None]
        plgpu.store(set_ref.at[i[:, None], jnp.arange(8)[None]], x_ref[...], mask=mask)

    i = np.array([2, 0, 2, 1], np.int32)
    x = normal(4, 8)
    (sums, sets), _ = checked(pl.pallas_call(kernel, [like(x)] * 2), i, x)
    np.testing.assert_allclose(sums, jnp.ones_like(x).at[i].add(x), 1e-6)
    np.testing.assert_array_equal(sets, jnp.ones_like(x).at[1:3, :5].set(x[[3, 2], :5]))


def test_indices_that_the_grid_and_its_loops_keep_inside_need_no_margins():
    def kernel(x_ref, o_ref):
        @pl.loop(0, 4)
        def _(i):
            o_ref[(i + 1) % 4] = x_ref[3 - i]

    block = pl.BlockSpec((4, 8), lambda i, j: (i, j))
    x = normal(8, 20)
    call = pl.pallas_call(kernel, like(x), grid=(2, 3), in_specs=[block], out_specs=block)
    assert not margins_in(checked(call, x)[1])


def assert_refused_by_the_checker(call, *arrays):
    [program] = ascend.compile(call, *arrays)
    found = [x for x in ascend.check(program) if x.severity == "error"]
    assert [x.kind for x in found] == ["bounds"] and "leaves its" in found[0].message


@pytest.mark.parametrize(
    "read",
    [
        lambda x, scratch, i: x[pl.ds(2 * i + 1, 2), :4],
        lambda x, scratch, i: x[:2, pl.ds(5 * i, 4)],
        lambda x, scratch, i: scratch[:2, pl.ds(5 * i, 4)],
        lambda x, scratch, i: x.at[:2].at[pl.ds(i, 2)][:, :4],
        lambda x, scratch, i: plgpu.load(x.at[:2, pl.ds(6 * i, 4)], mask=jnp.arange(4) < 3),
    ],
    ids=["rows", "columns", "scratch", "view", "masked"],
)
def test_the_checker_finds_an_index_that_leaves_its_block_but_not_its_array(read):
    def kernel(x_ref, o_ref, scratch_ref):
        scratch_ref[...] = x_ref[...]
        o_ref[...] = read(x_ref, scratch_ref, pl.program_id(0))

    call = pl.pallas_call(
        kernel,
        like(normal(4, 4)),
        grid=(2,),
        in_specs=[pl.BlockSpec((4, 8), lambda i: (0, 0))],
        out_specs=pl.BlockSpec((2, 4), lambda i: (i, 0)),
        scratch_shapes=[pltpu.VMEM((4, 8), jnp.float32)],
    )
    assert_refused_by_the_checker(call, normal(8, 16))


def test_the_checker_finds_an_index_map_that_leaves_an_inner_axis():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    specs = [pl.BlockSpec((2, 8), lambda i, shift=shift: (0, i + shift)) for shift in (1, 0)]
    call = pl.pallas_call(
        kernel, like(normal(2, 16)), grid=(2,), in_specs=specs[:1], out_specs=specs[1]
    )
    assert_refused_by_the_checker(call, normal(4, 16))


class RandomAccess:
    """A masked window of a random array, which may hang over any edge of it."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        rank = random.integers(1, 4)
        self.shape = tuple(random.integers(1, 12, rank).tolist())
        self.window = (*random.integers(1, 4, rank)[:-2], *random.integers(1, 11, rank)[-2:])
        self.starts = random.integers(-2, 5, rank).astype(np.int32)
        self.steps = random.choice([1, 1, 2, -1], rank).tolist()
        self.dtype = [np.float32, jnp.bfloat16, np.int32, np.int8][random.integers(4)]
        self.weights = random.integers(-2, 3, rank) * (random.random(rank) < 0.6)
        self.limit = int(random.integers(-2, 9))
        self.extra = random.integers(4)
        self.x = random.integers(1, 50, self.shape).astype(self.dtype)

    def indices_and_mask(self, xp, starts):
        places = xp.indices(self.window, sparse=True)
        indices = [starts[axis] + self.steps[axis] * x for axis, x in enumerate(places)]
        total = sum(int(weight) * x for weight, x in zip(self.weights, indices, strict=True))
        mask = [True, total < self.limit, total >= self.limit, total % 3 > 0][self.extra]
        for index, size in zip(indices, self.shape, strict=True):
            mask = mask & (index >= 0) & (index < size)
        return tuple(indices), mask


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.slow) for x in range(6, 60))]
)
def test_a_random_masked_access_equals_numpys(seed):
    case = RandomAccess(seed)

    def kernel(starts_ref, x_ref, loaded_ref, stored_ref):
        indices, mask = case.indices_and_mask(jnp, starts_ref)
        loaded = loaded_ref[...] = plgpu.load(x_ref.at[indices], mask=mask, other=-1)
        stored_ref[...] = x_ref[...]
        plgpu.store(stored_ref.at[indices], loaded + 50, mask=mask)

    indices, mask = case.indices_and_mask(np, case.starts)
    selected = tuple(np.broadcast_to(index, case.window)[mask] for index in indices)
    loaded = np.full(case.window, -1, case.dtype)
    loaded[mask] = case.x[selected]
    stored = case.x.copy()
    stored[selected] += 50
    call = pl.pallas_call(kernel, [like(loaded), like(stored)])
    results, program = checked(call, case.starts, case.x)
    if len(case.shape) < 3 and case.extra < 3:  # the checker can follow all of it
        assert not ascend.check(program, [case.starts])
    np.testing.assert_array_equal(results[0], loaded)
    np.testing.assert_array_equal(results[1], stored)
