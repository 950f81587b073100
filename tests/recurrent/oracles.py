"""Each recurrent layer, token by token in float64, written from its paper's equations."""

import numpy as np


def recurrence(q, k, v, g, beta, state):
    """Runs [time, heads, ...] from a state [heads, key, value]. Without beta it has no delta."""
    q, k, v, g, state = (np.asarray(x, np.float64) for x in (q, k, v, g, state))
    key_head = np.arange(v.shape[1]) // (v.shape[1] // k.shape[1])
    q, k, output = q[:, key_head], k[:, key_head], np.zeros(v.shape)
    for t in range(len(v)):
        state = state * np.exp(g[t])[..., None]
        written = v[t]
        if beta is not None:
            written = beta[t][:, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state = state + np.einsum("hk,hv->hkv", k[t], written)
        output[t] = np.einsum("hk,hkv->hv", q[t], state) / np.sqrt(q.shape[-1])
    return output, state


def values(parameter):
    return np.asarray(parameter[...], np.float64)


def linear(layer, x):
    return x @ values(layer.weight).T


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def convolved(layer, x):
    """Returns the convolved q, k and v, and what each convolution should remember."""
    outputs, histories = [], []
    for name in "qkv":
        taps = values(getattr(layer, f"{name}_conv1d").weight)[:, 0].T
        padded = np.pad(linear(getattr(layer, f"{name}_proj"), x), [(len(taps) - 1, 0), (0, 0)])
        y = sum(tap * padded[n : n + len(x)] for n, tap in enumerate(taps))
        outputs.append(y * sigmoid(y))
        histories.append(padded[len(x) :])
    return outputs, histories


def delta_rule(layer, x, key_heads, forget):
    (q, k, v), histories = convolved(layer, x)
    rate = np.exp(values(layer.A_log))[:, None]
    q, k = (y.reshape(len(x), key_heads, -1) for y in (q, k))
    q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
    v, a = (y.reshape(len(x), len(rate), -1) for y in (v, forget + values(layer.dt_bias)))
    bound = layer.lower_bound
    g = -rate * np.logaddexp(a, 0) if bound is None else bound * sigmoid(rate * a)
    zeros = np.zeros((len(rate), k.shape[2], v.shape[2]))
    o, state = recurrence(q, k, v, g, sigmoid(linear(layer.b_proj, x)), zeros)
    return rms(o), [state, *histories]


def kda(layer, x):
    """Like the others, it maps x [time, hidden] to the output, and the cache's arrays after it."""
    if layer.low_rank_gates:
        forget = linear(layer.f_b_proj, linear(layer.f_a_proj, x))
    else:
        forget = linear(layer.f_proj, x)
    o, held = delta_rule(layer, x, layer.num_heads, forget)
    y = (o * values(layer.o_norm.weight)).reshape(len(x), -1) * sigmoid(linear(layer.g_proj, x))
    return linear(layer.o_proj, y), held


def gated_delta_net(layer, x):
    o, held = delta_rule(layer, x, layer.shape.key_heads, linear(layer.a_proj, x))
    z = linear(layer.z_proj, x)
    y = (o * values(layer.norm.weight)).reshape(len(x), -1) * z * sigmoid(z)
    return linear(layer.out_proj, y), held


def lightning(layer, x):
    time, heads, width = len(x), layer.num_heads, layer.head_dim
    q, k, v = (
        linear(projection, x).reshape(time, heads, width)
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    angles = np.arange(time)[:, None, None] * layer.rope.theta ** -np.arange(0, 1, 2 / width)

    def positioned(y, norm):
        first, second = np.split(rms(y) * values(norm.weight), 2, axis=-1)
        turned = (first + 1j * second) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    q, k = positioned(q, layer.query_layernorm), positioned(k, layer.key_layernorm)
    g = np.broadcast_to(-np.array(layer.decay_rates)[:, None], (time, heads, 1))
    o, state = recurrence(q, k, v, g, None, np.zeros((heads, width, width)))
    groups = rms(o.reshape(time, -1, layer.g_norm.group_width)).reshape(time, -1)
    y = groups * values(layer.g_norm.weight) * sigmoid(linear(layer.g_proj, x))
    return linear(layer.dense, y), [state]
