"""Loops, branches, windows, random bits, masks and long axes, as models hold them."""

import jax
import jax.numpy as jnp
from jax import lax, nn, random

from tests.tiler.support import Integers


def halve(x):
    def step(state):
        return state[0] + 1, state[1] / 2

    return lax.while_loop(lambda state: abs(state[1]).max() > 0.3, step, (0, x))


def decode(table, w, first):
    """Greedy decoding into a buffer, until a token repeats."""

    def step(state):
        n, tokens = state
        return n + 1, tokens.at[n + 1].set((table[tokens[n]] @ w).argmax())

    def goes_on(state):
        n, tokens = state
        return (n < 6) & ((tokens == tokens[n]).sum() == 1)

    return lax.while_loop(goes_on, step, (0, jnp.full(8, -1).at[0].set(first)))


def switch(x, w, which):
    cases = [lambda x: x @ w, jnp.tanh, lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x)]
    return lax.switch(which, cases, x * 2) + x


def regrouping(x):
    return lax.scan(lambda h, x: ((h + x).T.reshape(h.shape), h.sum()), x[0], x, reverse=True)


def long_nested(x):
    def inner(total, row):
        return lax.scan(lambda h, y: (h / 2 + y, None), total, row)[0], total

    return lax.scan(inner, x[0, 0], x)


def cached(cache, x):
    def step(cache, token):
        n, x = token
        cache = lax.dynamic_update_slice_in_dim(cache, x[None], n, 0)
        return cache, cache.sum(0)

    return lax.scan(step, cache, (jnp.arange(len(x)), x))


def dropout(x, seed):
    keys = random.split(random.fold_in(random.key(seed), 3), 3)
    return jnp.where(random.bernoulli(keys[1], 0.7, x.shape), x, 0), random.key_data(keys[2])


def noisy_steps(x):
    def step(key, x):
        key, own = random.split(key)
        return key, x + random.uniform(own, x.shape)

    return lax.scan(step, random.key(1), x)[1]


def conv(x, w, strides=(1, 1), groups=1, **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, strides, "SAME", dimension_numbers=numbers, feature_group_count=groups, **options
    )


def long_depthwise(x, taps):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, taps, [1], [(139, 0)], None, None, numbers, x.shape[-1])


def gradient(function):
    return lambda *x: jax.grad(lambda x: (function(*x) ** 2).sum())(x)


def ragged_gradient(x, w, sizes):
    return gradient(lambda x, w: lax.ragged_dot(x, w, sizes))(x, w)


def solve(a, b):
    a = a + 9 * jnp.eye(a.shape[-1])
    left = lax.linalg.triangular_solve(a / 9, b, left_side=True, lower=True, unit_diagonal=True)
    return left, lax.linalg.triangular_solve(a, b.mT, lower=True, transpose_a=True)


def experts(x, router, matrices):
    weights, chosen = lax.top_k(nn.softmax(x @ router), 2)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(matrices))
    y = lax.ragged_dot(x[order // 2], matrices, sizes)[jnp.argsort(order)]
    return (y.reshape(len(x), 2, -1) * weights[..., None]).sum(1)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")


def masked_attention(mask, fill=-jnp.inf):
    def attend(q, k, v, *lengths):
        query, key = jnp.arange(len(q))[:, None], jnp.arange(len(k))
        return nn.softmax(jnp.where(mask(query, key, *lengths), q @ k.T / 4, fill)) @ v

    return attend


QKV = [(21, 8)] * 3
GROUPS = Integers((5,), 0, 12)

MODELS = {
    "while": (halve, (13, 19)),
    "batched while": (jax.vmap(halve), (3, 19)),
    "decode": (decode, (19, 16), (16, 19), Integers((), 0, 19)),
    "switch": (switch, (13, 16), (16, 16), Integers((), 2, 3)),
    "long regrouping scan": (regrouping, (7, 4, 6)),
    "long nested scan": (long_nested, (5, 70, 9)),
    "scan with a cache": (cached, (9, 20), (6, 20)),
    "dropout": (dropout, (13, 19), Integers((), 0, 99)),
    "normal": (lambda x: x + random.normal(random.PRNGKey(2), x.shape), (5, 9)),
    "categorical": (lambda x: random.categorical(random.key(0), x), (5, 19)),
    "keys in a scan": (noisy_steps, (5, 9)),
    "large window": (lambda x, w: conv(x, w, (2, 1)), (2, 9, 11, 16), (5, 5, 16, 7)),
    "one channel": (lambda x, w: conv(x, w, rhs_dilation=(1, 2)), (1, 9, 11, 1), (5, 4, 1, 7)),
    "long depthwise": (long_depthwise, (2, 150, 16), (140, 1, 16)),
    "strided gradient": (gradient(lambda x, w: conv(x, w, (2, 2))), (2, 9, 11, 3), (3, 2, 3, 5)),
    "grouped gradient": (gradient(lambda x, w: conv(x, w, groups=2)), (2, 5, 6, 4), (2, 2, 2, 6)),
    "large pool": (lambda x: lax.reduce_window(x, 0.0, lax.add, (12, 11), (3, 1), "SAME"), (19, 9)),
    "pool's gradient": (gradient(max_pool), (2, 9, 7, 16)),
    "pool's tangent": (lambda x, t: jax.jvp(max_pool, [x], [t]), (1, 5, 4, 3), (1, 5, 4, 3)),
    "ragged dot": (lax.ragged_dot, (50, 24), (5, 24, 19), GROUPS),
    "ragged batch": (jax.vmap(lax.ragged_dot), (2, 40, 8), (2, 3, 8, 9), Integers((2, 3), 0, 13)),
    "ragged gradient": (ragged_gradient, (50, 24), (5, 24, 19), GROUPS),
    "long sort": (lambda x: lax.sort_key_val(jnp.round(x * 9), jnp.arange(x.size)), (9001,)),
    "long top k": (lambda x: lax.top_k(jnp.round(x * 9), 5), (2, 9001)),
    "top half": (lambda x: lax.top_k(x, 4500), (9000,)),
    "searchsorted": (lambda x, y: jnp.searchsorted(jnp.sort(x), y), (37,), (5, 9)),
    "cumlogsumexp": (lambda x, y: (lax.cumlogsumexp(x, 1), lax.cumlogsumexp(y)), (5, 19), (2100,)),
    "reverse": (lambda x, y: (x[::-1, ::-1], y[::-1]), (13, 19), (9001,)),
    "triangular solve": (solve, (2, 11, 11), (2, 11, 5)),
    "parity": (lambda i: jnp.bitwise_xor.reduce(i, 0), Integers((5, 4), 0, 99)),
    "patches": (lambda x, w: conv(x, w, (5, 5)), (1, 10, 10, 3), (5, 5, 3, 16)),
    "experts": (experts, (12, 16), (16, 4), (4, 16, 24)),
    "band": (masked_attention(lambda q, k: (k <= q) & ~(q - k > 5)), *QKV),
    "finite mask": (masked_attention(lambda q, k: q >= k, -1e30), *QKV),
    "hidden rows": (masked_attention(lambda q, k: q > k + 6, -1e30), *QKV),
    "prefix": (masked_attention(lambda q, k, n: (k <= q) | (k < n)), *QKV, Integers((), 6, 9)),
    "masked chain": (lambda a, b: (a @ (jnp.tril(b) @ a)) @ b, (12, 12), (12, 12)),
    "linear attention": (lambda q, k, v: jnp.tril(q @ k.T) @ v, *QKV),
}  # fmt: skip
