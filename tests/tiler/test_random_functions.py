"""Random chains of operations on awkward shapes, against XLA."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from tests.tiler.support import arrays, assert_matches


def split(x, axis, n):
    size = x.shape[axis]
    factor = [f for f in range(1, size + 1) if size % f == 0][n % 2 - 2] if size > 1 else 1
    return x.reshape(*x.shape[:axis], size // factor, factor, *x.shape[axis + 1 :])


def scanned(x, axis, n):
    def step(state, x):
        state = state / 2 + x - (state.mean() if n % 2 else 0)
        return state, state

    x = jnp.moveaxis(x, axis, 0)
    state, stacked = lax.scan(step, x[0], x, reverse=n > 1)
    return stacked + state if n == 3 else stacked


def padded(x, axis, n):
    return lax.pad(x, 0.5, [(n, 2 - n, 0) if d == axis else (0, 0, 0) for d in range(x.ndim)])


def contracted(x, axis, n):
    [weight] = arrays((x.shape[axis], 3 + 4 * n))
    return jnp.tensordot(x, weight / 4, (axis, 0))


def positions(x, axis, n):
    """Indices that depend on the data, but not on its rounding. Some repeat or are out of range."""
    return (jnp.arange(3 + 4 * n) * 5) % (x.shape[axis] + 2) - jnp.isfinite(x).all()


def scattered(x, axis, n):
    x = jnp.moveaxis(x, axis, 0)
    indices = positions(x, 0, n)
    updates = jnp.take(x, indices + 1, 0, mode="clip") * 2
    return getattr(x.at[indices], ("set", "add", "max", "set")[n])(updates, mode="drop")


def shifted(x, axis, n):
    start = positions(x, axis, n)[1]
    part = lax.dynamic_slice_in_dim(x, start, (x.shape[axis] + 1) // 2, axis)
    return lax.dynamic_update_slice_in_dim(x, -part, start // 2, axis) if n % 2 else part


def looped(x, axis, n):
    count = positions(x, axis, n)[1] % 3
    return lax.fori_loop(0, count, lambda i, y: lax.cond(i > 0, jnp.tanh, jnp.flip, y), x)


STEPS = [
    lambda x, axis, n: jax.nn.sigmoid(x) * x + n,
    lambda x, axis, n: x - x.mean(axis, keepdims=True),
    lambda x, axis, n: x.max(axis, keepdims=x.ndim == 1),
    lambda x, axis, n: jax.nn.softmax(x, axis),
    lambda x, axis, n: jnp.moveaxis(x, axis, n % x.ndim),
    lambda x, axis, n: x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]),
    lambda x, axis, n: x.reshape(x.shape[::-1]),
    lambda x, axis, n: lax.slice_in_dim(x, min(n, x.shape[axis] - 1), None, 1 + n % 2, axis),
    lambda x, axis, n: jnp.concatenate([x, x * x], axis),
    lambda x, axis, n: x + jnp.roll(x, n, axis),
    lambda x, axis, n: jnp.cumsum(x, axis),
    lambda x, axis, n: x + lax.broadcasted_iota(x.dtype, x.shape, axis),
    lambda x, axis, n: jnp.moveaxis(x[..., None] * jnp.array([1.0, -2.0]), -1, axis),
    split,
    scanned,
    padded,
    contracted,
    lambda x, axis, n: jnp.take(x, positions(x, axis, n), axis, mode="fill", fill_value=1),
    lambda x, axis, n: jnp.sort(x, axis, descending=n > 1),
    lambda x, axis, n: jnp.stack([x, x * x], -1).reshape(*x.shape[:-1], -1),
    scattered,
    shifted,
    looped,
]
CASES = given(
    shape=st.lists(st.sampled_from([6, 4, 9, 1, 17]), min_size=2, max_size=3),
    steps=st.lists(
        st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 3), st.integers(0, 3)),
        min_size=3,
        max_size=6,
    ),
    block=st.sampled_from([None, 4, 7]),
)


def check(shape, steps, block):
    def function(x):
        values = [x]
        for step, axis, n in steps:
            values.append(STEPS[step](values[-1], axis % values[-1].ndim, n))
        return values[-1], values[len(steps) // 2]

    assert_matches(function, arrays(shape), block, tolerance=1e-4)


@settings(max_examples=8)
@CASES
def test_a_few_random_functions_match_xla(shape, steps, block):
    check(shape, steps, block)


@pytest.mark.slow
@settings(max_examples=80)
@CASES
def test_many_random_functions_match_xla(shape, steps, block):
    check(shape, steps, block)
