"""Sorting, top-k, look-ups and rearrangements, against XLA's own results."""

from random import Random

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import ascend_xla_backend as ascend
from tests.backend.support import as_kernel, assert_matches_jax, instructions_in, normal


def with_ties(*shape):
    x = (normal(*shape) * 3).round() + np.float32(0)
    largest = np.finfo(np.float32).max
    x.flat[:7] = np.inf, np.nan, largest, -np.inf, np.inf, np.nan, -largest
    return np.random.default_rng(0).permuted(x, axis=-1)


@pytest.fixture(scope="module")
def small_chip(tmp_path_factory):
    """A chip that sorts 512 keys at once, so that short rows take the paths of long ones."""
    path = tmp_path_factory.mktemp("chips") / "small.toml"
    path.write_text("ub_kib = 24\n")
    return path


@settings(max_examples=10)
@given(st.integers(1, 9), st.integers(7, 700), st.data())
def test_top_k_is_exact_and_ties_go_to_the_earlier(rows, length, data):
    k = data.draw(st.integers(1, min(length, 20)) | st.integers(1, length))
    assert_matches_jax(lambda x: lax.top_k(x, k), with_ties(rows, length))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint32", "int8"])
def test_sorting_is_stable_along_either_axis(dtype):
    x = with_ties(40, 75)
    x[3, :2] = 0.0, -0.0
    if "int" in dtype:
        x = np.int64(normal(40, 75) * 3) * 987_654_321
    assert_matches_jax(
        lambda x: (x.argsort(1), jnp.sort(x, 0), lax.top_k(x[4:], 3)[1]), x.astype(dtype)
    )


def test_a_sorted_row_is_searched():
    def searches(x):
        places = jnp.searchsorted(jnp.sort(x[0]), x[1], side="right", method="compare_all")
        return places, lax.approx_min_k(x[2:], 3)[0], lax.approx_max_k(x[2:], 3)[0]

    assert_matches_jax(searches, with_ties(4, 40))


def test_several_keys_sort_in_dictionary_order():
    first, second = np.int32(normal(2, 3, 50)), with_ties(2, 3, 50)
    assert_matches_jax(lambda *x: lax.sort(x, num_keys=2), first, second, normal(2, 3, 50))


@pytest.mark.parametrize("k", [5, 200, 1000])
def test_rows_longer_than_one_sort(small_chip, k):
    with ascend.emulate(small_chip):
        assert_matches_jax(lambda x: lax.top_k(x, k), with_ties(2, 1300))


def test_a_long_row_is_sorted(small_chip):
    with ascend.emulate(small_chip):
        assert_matches_jax(lambda x: x.argsort(), with_ties(1700))


def test_the_longest_row_of_one_sort():
    assert_matches_jax(lambda x: (*lax.top_k(x, 2048), x.argsort()), with_ties(1, 8192))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_elements_are_looked_up_on_the_vector_unit(dtype):
    def look_ups(x, indices):
        return (
            jnp.take_along_axis(x, indices, 1, mode="fill", fill_value=7),
            jnp.take_along_axis(x, indices[:, :1], 1, mode="clip"),
            jnp.take_along_axis(x[:, :13], indices % 6, 0),
            jnp.take(x, indices[0], 1, mode="clip"),
            x[0][indices],
            x[indices[0] % 6, indices[1]],
            x[:, ::-1],
        )

    x = (normal(6, 50) * 20).astype(dtype)
    indices = np.random.default_rng(0).integers(-3, 55, (6, 13), np.int32)
    assert_matches_jax(look_ups, x, indices)
    assert "GETVALUE" not in instructions_in(as_kernel(look_ups), x, indices)


def swap_pairs(x):
    pairs = x.reshape(len(x), -1, 2)
    return jnp.stack([-pairs[..., 1], pairs[..., 0]], axis=-1).reshape(x.shape)


REARRANGEMENTS = {
    "pairs": swap_pairs,
    "every fourth": lambda x: x[:, 3::4] + 1,
    "every third": lambda x: x[:, 1::3] + 1,
    "short repeats": lambda x: jnp.repeat(x[:, :8], 16, axis=1) * x,
    "long repeats": lambda x: jnp.repeat(x[:, :3], 64, axis=1) + 1,
    "odd repeats": lambda x: jnp.repeat(x, 3, axis=1) + 1,
    "groups": lambda x: ((x + 1).reshape(-1, 32) * 2).reshape(x.shape) + x,
    "shuffle": lambda x: x.reshape(len(x), 8, -1).swapaxes(1, 2).reshape(x.shape) + 1,
}


@pytest.mark.parametrize(("rows", "dtype"), [(5, "bfloat16"), (70, "float32")])
def test_rearrangements_give_the_same_elements(rows, dtype):
    x = normal(rows, 128).astype(dtype)
    assert_matches_jax(lambda x: [f(x) for f in REARRANGEMENTS.values()], x)


def random_move(random, x):
    """Reshapes, transposes, slices, repeats or joins an array."""
    axis = random.randrange(x.ndim)
    size = x.shape[axis]
    divisor = random.choice([n for n in (1, 2, 3, 4, 8, 16) if size % n == 0])
    moves = [
        lambda: x.reshape(*x.shape[:axis], -1, divisor, *x.shape[axis + 1 :]),
        lambda: x.reshape(*x.shape[:axis], -1),
        lambda: jnp.moveaxis(x, axis, -1),
        lambda: lax.slice_in_dim(x, random.randrange(min(size, 3)), size, divisor, axis),
        lambda: jnp.repeat(x, random.choice([2, 8]), axis),
        lambda: jnp.concatenate([x * 2, x], axis),
    ]
    return random.choice(moves[1:4] if x.ndim > 2 or x.size > 2000 else moves)()


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from(["float32", "bfloat16", "uint8"]))
def test_any_chain_of_moves_gives_the_same_elements(seed, dtype):
    def chain(x):
        random = Random(seed)
        x = x + 1
        for _ in range(5):
            x = random_move(random, x)
        return x.reshape(len(x), -1) + 1

    assert_matches_jax(chain, abs(normal(4, 48) * 30).round().astype(dtype))


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_a_rearrangement_needs_no_workspace(name):
    [program] = ascend.compile(as_kernel(REARRANGEMENTS[name]), normal(16, 128))
    assert program.workspace.size == 0
