"""Kimi Delta Attention (KDA; Kimi Linear, arXiv:2510.26692).

It is linear attention with a delta rule, and a learned decay for each key channel.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array, lax

from ling_jax.kernels import sequence_parallel
from ling_jax.kernels.convolution import convolve
from ling_jax.kernels.delta_rule.api import check_gate, kda_rows
from ling_jax.kernels.delta_rule.ascend_decode import (
    L2_EPSILON,
    LayerParameters,
    Pools,
    TokenInputs,
    decode_layer,
    has_fused_decode,
)
from ling_jax.kernels.rows import Rows
from ling_jax.modules.base import Module, StatefulModule
from ling_jax.modules.basic import Linear, RMSNorm, project_together
from ling_jax.modules.cache import CacheSpec, Leaf, per_sequence
from ling_jax.modules.parameters import (
    UNQUANTISED,
    ZEROS,
    Uniform,
    fan_in_uniform,
    float32_parameter,
)
from ling_jax.modules.step import Step
from sharding.layout import Extent

_DECAY_BIAS = Uniform(-1, -7)  # memories from about one token long to a few hundred


class Projections(NamedTuple):
    """The inputs of the recurrence, before any convolution. Each is [tokens, channels]."""

    q: Array
    k: Array
    v: Array
    forget: Array
    beta: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KdaCache(Generic[Leaf]):
    """What KDA keeps for each sequence.

    Attributes:
        states: [slots, heads, key, value].
        histories: The last q, k and v before their convolutions, [slots, width - 1, channels].
        replay: The last speculative step's projections, [slots, 1 + drafts, channels].
    """

    states: Leaf
    histories: tuple[Leaf, ...]
    replay: tuple[Leaf, ...] = ()


def l2_normalise(x: Array) -> Array:
    """Scales the last axis to length 1. The epsilon is added to the sum of squares."""
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)


def log_decay(a: Array, a_log: Array, lower_bound: float | None) -> Array:
    """Computes the gate from its pre-activation [tokens, heads, key] and `A_log` [heads]."""
    rate = jnp.exp(a_log)[:, None]
    if lower_bound is None:
        return -rate * jax.nn.softplus(a)
    return lower_bound * jax.nn.sigmoid(rate * a)


class ShortConvolution(Module):
    """A causal depthwise convolution over the last `width` tokens, followed by SiLU."""

    def __init__(
        self, channels: int, width: int, *, axis: str | None = None, rngs: nnx.Rngs
    ) -> None:
        axes = (axis, channels), (None, 1), (None, width)
        self.weight = float32_parameter(*axes, initialiser=fan_in_uniform(width), rngs=rngs)

    @property
    def taps(self) -> Array:
        """The weights as [width, channels]. The last tap meets the current token."""
        return rearrange(self.weight[...], "channel 1 tap -> tap channel")

    def __call__(self, x: Array) -> Array:
        """Convolves x [batch, time, channels] along time."""
        batch, time, channels = x.shape
        history = jnp.zeros((batch, self.weight.shape[-1] - 1, channels))
        tokens = jnp.asarray(x, jnp.float32).reshape(-1, channels)
        y, _ = self.forward(tokens, Rows.dense(batch, time), history)
        return y.reshape(x.shape)

    def forward(self, x: Array, rows: Rows, history: Array) -> tuple[Array, Array]:
        """Convolves x [tokens, channels], and updates `history` [slots, width - 1, channels]."""
        kernel = partial(convolve, backend=self.backend)
        return sequence_parallel.convolve(
            self.partitioning.ranks, kernel, x, self.taps, history, rows
        )


class KDA(StatefulModule[KdaCache[Array]]):
    """A Kimi Delta Attention layer.

    Args:
        head_dim: The width of a head's keys, and of its values.
        conv_size: The tokens that the short convolutions span.
        lower_bound: The least log decay, which a sigmoid approaches. None is the unbounded
            softplus gate.
        low_rank_gates: The decay and output gates go through a bottleneck of `head_dim`.
    """

    scope = "kda"
    splits_sequences = True

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        conv_size: int = 4,
        lower_bound: float | None = -5.0,
        low_rank_gates: bool = False,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.conv_size = conv_size
        self.lower_bound = lower_bound
        self.low_rank_gates = low_rank_gates
        channels = num_heads * head_dim
        to_heads = partial(Linear, hidden_size, axes=("embed", "heads"), rngs=rngs)
        convolution = partial(ShortConvolution, channels, conv_size, axis="heads", rngs=rngs)

        self.q_proj = to_heads(channels)
        self.k_proj = to_heads(channels)
        self.v_proj = to_heads(channels)
        self.q_conv1d = convolution()
        self.k_conv1d = convolution()
        self.v_conv1d = convolution()
        if low_rank_gates:
            down = partial(Linear, hidden_size, head_dim, axes=("embed", "latent"), rngs=rngs)
            up = partial(Linear, head_dim, channels, axes=("latent", "heads"), rngs=rngs)
            self.f_a_proj = down()
            self.f_b_proj = up()
            self.g_a_proj = down()
            self.g_b_proj = up()
        else:
            self.f_proj = to_heads(channels)
            self.g_proj = to_heads(channels)
        self.b_proj = to_heads(num_heads, usage=UNQUANTISED)
        self.A_log = float32_parameter(("heads", num_heads), initialiser=ZEROS, rngs=rngs)
        self.dt_bias = float32_parameter(("heads", channels), initialiser=_DECAY_BIAS, rngs=rngs)
        self.o_norm = RMSNorm(head_dim, epsilon=epsilon, rngs=rngs)
        self.o_proj = Linear(channels, hidden_size, axes=("heads", "embed"), rngs=rngs)

    def forward(
        self, x: Array, step: Step, cache: KdaCache[Array]
    ) -> tuple[Array, KdaCache[Array]]:
        together = partial(project_together, x, self.q_proj, self.k_proj, self.v_proj, self.b_proj)
        if self.low_rank_gates:
            q, k, v, beta, forget, gate = together(self.f_a_proj, self.g_a_proj)
            forget = self.f_b_proj(forget)
            gate = self.g_b_proj(gate)
        else:
            q, k, v, beta, forget, gate = together(self.f_proj, self.g_proj)
        projections = Projections(q, k, v, forget, beta)
        if has_fused_decode(self.backend, step.rows) and not step.is_speculative:
            y, cache = self._decode_at_once(projections, gate, step.rows, cache)
            return self.o_proj(y), cache
        recur = self._recur_speculatively if step.is_speculative else self._recur
        o, cache = recur(projections, step.rows, cache)
        y = self.o_norm(o) * jax.nn.sigmoid(self._by_head(gate))
        return self.o_proj(rearrange(y, "t head d -> t (head d)")), cache

    def commit(self, rows: Rows, cache: KdaCache[Array]) -> KdaCache[Array]:
        """Replays the accepted tokens of the last speculative step onto the real states."""
        replayed = (rearrange(x[rows.slots], "row t c -> (row t) c") for x in cache.replay)
        _, cache = self._recur(Projections(*replayed), rows, cache)
        return cache

    def cache_spec(self, drafts: int) -> KdaCache[CacheSpec]:
        heads = "heads", self.num_heads
        channels = "heads", self.num_heads * self.head_dim
        states = per_sequence(heads, (None, self.head_dim), (None, self.head_dim))
        history = per_sequence((None, self.conv_size - 1), channels, content="history")
        widths = (channels, channels, channels, channels, heads) if drafts else ()
        replay = tuple(per_sequence((None, 1 + drafts), x, content="replay") for x in widths)
        return KdaCache(states, (history,) * 3, replay)

    def extents(self) -> list[Extent]:
        return [Extent("heads", self.num_heads, "attention heads")]

    def check(self) -> None:
        check_gate(self.lower_bound, self.backend)

    def _decode_at_once(
        self, projections: Projections, gate: Array, rows: Rows, cache: KdaCache[Array]
    ) -> tuple[Array, KdaCache[Array]]:
        """Does all that lies between the projections in one kernel."""
        assert self.lower_bound is not None  # `check` refuses such a gate on this backend
        q, k, v, forget, beta = projections
        taps = self.q_conv1d.taps, self.k_conv1d.taps, self.v_conv1d.taps
        y, pools = decode_layer(
            TokenInputs((q, k, v), forget, gate, beta),
            LayerParameters(taps, self.dt_bias[...], self.A_log[...], self.o_norm.weight[...]),
            Pools(cache.states, cache.histories),
            rows,
            lower_bound=self.lower_bound,
            epsilon=self.o_norm.epsilon,
            dtype=self.dtype,
        )
        return y, replace(cache, states=pools.states, histories=pools.histories)

    def _recur(
        self, projections: Projections, rows: Rows, cache: KdaCache[Array]
    ) -> tuple[Array, KdaCache[Array]]:
        """Runs all that is recurrent: the convolutions and the delta rule."""
        q, q_history = self.q_conv1d.forward(projections.q, rows, cache.histories[0])
        k, k_history = self.k_conv1d.forward(projections.k, rows, cache.histories[1])
        v, v_history = self.v_conv1d.forward(projections.v, rows, cache.histories[2])
        q, k, v, a = map(self._by_head, (q, k, v, projections.forget + self.dt_bias[...]))
        g = log_decay(a, self.A_log[...], self.lower_bound)
        inputs = l2_normalise(q), l2_normalise(k), v, g, jax.nn.sigmoid(projections.beta)

        kernel = partial(
            kda_rows, lower_bound=self.lower_bound, backend=self.backend, dtype=self.dtype
        )
        ranks = self.partitioning.ranks
        o, states = sequence_parallel.kda(ranks, kernel, inputs, cache.states, rows)
        return o, replace(cache, states=states, histories=(q_history, k_history, v_history))

    def _recur_speculatively(
        self, projections: Projections, rows: Rows, cache: KdaCache[Array]
    ) -> tuple[Array, KdaCache[Array]]:
        """Recurs on a scratch copy of the rows' states, and records what `commit` will replay.

        A state cannot be rolled back, and a token's projections are far smaller than a state is.
        """
        scratch = jax.tree.map(lambda pool: pool[rows.slots], replace(cache, replay=()))
        scratch_rows = replace(rows, slots=jnp.arange(rows.count, dtype=jnp.int32))
        o, _ = self._recur(projections, scratch_rows, scratch)
        replay = tuple(
            pool.at[rows.slots].set(x.reshape(rows.count, -1, x.shape[1]), unique_indices=True)
            for pool, x in zip(cache.replay, projections, strict=True)
        )
        return o, replace(cache, replay=replay)

    def _by_head(self, x: Array) -> Array:
        return rearrange(x, "t (head d) -> t head d", d=self.head_dim)
