"""Functions of every kind that `tile` takes, with the shapes of their arguments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn


def attend(q, k, v, causal=False):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
    if causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), v)


def windowed(q, k, v):
    """Its first blocks of keys are all masked for the later queries."""
    gap = jnp.arange(len(q))[:, None] - jnp.arange(len(k))
    return nn.softmax(jnp.where((gap >= 0) & (gap < 4), q @ k.T, -jnp.inf)) @ v


def rope(x, angle):
    a, b = jnp.split(x, 2, -1)
    return x * angle[:, None] + jnp.concatenate([-b, a], -1) * (1 - angle[:, None])


def interleaved(x):
    return jnp.stack([-x[:, 1::2], x[:, ::2]], -1).reshape(x.shape)


def statistics(x):
    mean = x.mean(-1)
    return {"mean": mean, "rest": ((x - mean[:, None]) / x.std(-1, keepdims=True), x.max(0))}


def group_norm(x):
    groups = x.reshape(2, 3, -1)
    return nn.standardize(groups).reshape(x.shape) * 2


def depthwise(x, taps):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, taps, [1], [(3, 0)], None, None, numbers, x.shape[-1])


def rnn(x, w, h):
    def step(h, x):
        h = jnp.tanh(h @ w / 4 + x)
        return h, h

    return lax.scan(step, h, x @ w)


def decay(x, a):
    def step(h, token):
        h = h * nn.sigmoid(token[1]) + token[0]
        return h, h

    return jax.vmap(lambda x, a: lax.scan(step, x[0] * 0, (x, a), reverse=True)[1])(x, a) * 2


def shift_register(x, taps):
    def step(carry, x):
        history, count = carry
        window = jnp.concatenate([history, x[None]])
        return (window[1:], count + 1), (window * taps).sum(0) / count

    return lax.scan(step, (jnp.zeros((3, x.shape[1])), 1.0), x)


def running(x):
    return lax.scan(lambda total, x: (total + x, total), jnp.zeros(x.shape[1:]), x)


def nested(x):
    return lax.scan(lambda total, x: (total + running(x)[0], total), x[0, 0], x)[1]


def two_scans(x):
    total, sums = running(x)
    return running(sums / total)[1].sum(0), sums[-1]


def cross_entropy(logits, labels):
    labels = (abs(labels) * 9).astype(jnp.int32)[:, None] % logits.shape[1]
    return -jnp.take_along_axis(nn.log_softmax(logits), labels, 1).mean()


def swiglu_layer(x, up, down):
    gate, value = jnp.split(x @ up, 2, -1)
    return (nn.silu(gate) * value) @ down + x


def regrouping_scan(x):
    return lax.scan(lambda h, x: ((h + x).T.reshape(h.shape), h.sum()), x[0], x)


CONSTANT = np.linspace(0, 1, 19, dtype=np.float32)
HEADS = (2, 21, 3, 8)

FUNCTIONS = {
    "elementwise": (lambda x, y: nn.gelu(x) * nn.softplus(y) + CONSTANT, (13, 19), (13, 1)),
    "scalars": (lambda x, y: (x * y, jnp.exp(y)), (), ()),
    "softmax": (nn.softmax, (3, 11, 37)),
    "softmax down": (lambda x: nn.softmax(x, 0), (37, 19)),
    "logsumexp": (lambda x: nn.logsumexp(x, (0, 2)), (7, 5, 19)),
    "statistics": (statistics, (13, 37)),
    "total": (lambda x: (x * x).sum(), (13, 37)),
    "other reductions": (lambda x: (x.min(1), (x > 2).any(1), x[:, :9].prod(1)), (13, 19)),
    "argmax": (lambda x: (x.argmax(1), jnp.round(x).argmin(0)), (13, 19)),
    "top k": (lambda x: lax.top_k(nn.sigmoid(x), 3), (13, 19)),
    "group norm": (group_norm, (2, 6, 5, 4)),
    "transpose": (lambda x, y: x.transpose(2, 0, 1) + y, (5, 7, 19), (19, 1, 7)),
    "self transpose": (lambda x: x + x.T * x.sum(1), (19, 19)),
    "regroup": (lambda x: jnp.exp(x.T).reshape(6, 10) + x.reshape(6, 10), (4, 15)),
    "merge": (lambda x, y: jnp.exp(x).reshape(7, 24) * y, (7, 3, 8), (24,)),
    "repeat": (lambda x: jnp.repeat(x, 3, 0) + jnp.tile(x, (3, 1)), (5, 9)),
    "slices": (lambda x: jnp.exp(x)[1:, 2::3] - x[:-1, :6] + x[4, 3], (13, 19)),
    "pad": (lambda x: lax.pad(x * 2, 1.5, [(2, -1, 0), (1, 3, 1)]), (13, 9)),
    "concatenate": (lambda x, y: jnp.concatenate([nn.softmax(x), y, x], 1), (13, 9), (13, 2)),
    "roll and flip": (lambda x: jnp.roll(x, 3, 1) + x[::-1], (13, 19)),
    "rope": (rope, (13, 3, 16), (13, 16)),
    "interleaved": (interleaved, (5, 12)),
    "cumsum": (lambda x: jnp.cumsum(x * x, 0)[1:] + lax.cummax(x, 1, reverse=True)[1:], (13, 19)),
    "long cumsum": (lambda x: (jnp.cumsum(x, 1), lax.cummin(x, 1, reverse=True)), (2, 2100)),
    "long total": (lambda x: (x.max(), abs(x).sum(1)), (2, 70_000)),
    "matmul": (lambda x, w, b: nn.relu(x @ w + b), (21, 37), (37, 19), (19,)),
    "gram": (lambda x: x @ x.T, (21, 21)),
    "einsum": (lambda a, b: jnp.einsum("abij,jcai->cba", a, b), (2, 5, 3, 9), (9, 7, 2, 3)),
    "vectors": (lambda m, v: (m @ v, jnp.outer(v, v), v @ v), (21, 19), (19,)),
    "layer": (swiglu_layer, (21, 16), (16, 38), (19, 16)),
    "attention": (attend, HEADS, HEADS, HEADS),
    "causal": (lambda *x: attend(*x, causal=True), HEADS, HEADS, HEADS),
    "windowed": (windowed, (21, 8), (21, 8), (21, 8)),
    "depthwise": (depthwise, (2, 21, 9), (4, 1, 9)),
    "convolution": (lambda x, w: lax.conv(x, w, (2, 1), "SAME"), (1, 3, 7, 6), (4, 3, 2, 2)),
    "pool": (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3, 1), (2, 1), "SAME"), (13, 9)),
    "rnn": (rnn, (7, 6, 16), (16, 16), (6, 16)),
    "decay": (decay, (3, 7, 19), (3, 7, 19)),
    "shift register": (shift_register, (7, 19), (4, 19)),
    "nested scans": (nested, (5, 3, 9)),
    "two scans": (two_scans, (7, 9)),
    "regrouping scan": (regrouping_scan, (3, 4, 6)),
    "counted loop": (lambda x: lax.fori_loop(0, 4, lambda i, y: y * x[i], x[0]), (4, 9)),
    "cond": (lambda x: lax.cond(x.sum() > 0, jnp.exp, jnp.tanh, x), (13, 9)),
    "cross entropy": (cross_entropy, (13, 19), (13,)),
    "lookup": (lambda t, i: t[(i * 3).astype(jnp.int32)], (19, 9), (2, 5)),
    "gradient": (jax.grad(lambda x, w: nn.standardize(x @ w)[:, 0].sum(), (0, 1)), (9, 7), (7, 19)),
    "no work": (lambda x: (x, x.reshape(-1), jnp.ones(3), x[:0]), (3, 5)),
}
