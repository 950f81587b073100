"""What KDA and Gated DeltaNet share: all that lies between their projections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array, lax

from ling_jax.kernels.delta_rule.ascend_decode import (
    LayerParameters,
    Pools,
    TokenInputs,
    decode_layer,
    has_fused_decode,
)
from ling_jax.kernels.delta_rule.gates import ACTIVATIONS, L2_EPSILON, Activation, log_decay
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.rows import Rows
from ling_jax.modules.basic import RMSNorm
from ling_jax.modules.cache import CacheSpec, per_sequence
from ling_jax.modules.convolution import ShortConvolution
from ling_jax.modules.parameters import Uniform
from ling_jax.modules.recurrent import RecurrentCache, RecurrentModule, by_head, replay_specs
from ling_jax.modules.step import Step

DECAY_BIAS = Uniform(-1, -7)  # memories from about one token long to a few hundred


class Projections(NamedTuple):
    """The inputs of the recurrence, before any convolution. Each is [tokens, channels]."""

    q: Array
    k: Array
    v: Array
    forget: Array
    beta: Array


@dataclass(frozen=True)
class DeltaRuleShape:
    """The sizes of a whole layer, before a layout splits its heads."""

    key_heads: int
    heads: int
    key: int
    value: int
    decays: int  # in a head: one, or one for each key channel
    conv_size: int


def l2_normalise(x: Array) -> Array:
    """Scales the last axis to length 1. The epsilon is added to the sum of squares."""
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)


class DeltaRuleModule(RecurrentModule):
    """Short convolutions, a delta rule with a learned decay, and a gated norm of each head.

    A subclass creates the parameters named here, and calls `mix` between its projections.
    """

    output_gate: ClassVar[Activation]
    shape: DeltaRuleShape
    lower_bound: float | None
    q_conv1d: ShortConvolution
    k_conv1d: ShortConvolution
    v_conv1d: ShortConvolution
    A_log: nnx.Param[Array]
    dt_bias: nnx.Param[Array]

    def mix(
        self,
        projections: Projections,
        gate: Array,
        norm: RMSNorm,
        step: Step,
        cache: RecurrentCache[Array],
    ) -> tuple[Array, RecurrentCache[Array]]:
        """Returns the input of the output projection, [tokens, channels], and the new cache."""
        if has_fused_decode(self.backend, step.rows, cache.states) and not step.is_speculative:
            return self._decode_at_once(projections, gate, norm, step.rows, cache)
        o, cache = self.scan_or_verify(projections, step, cache)
        y = norm(o) * ACTIVATIONS[self.output_gate](by_head(gate, self.shape.value))
        return rearrange(y, "t head d -> t (head d)"), cache

    def scan(
        self, projections: Sequence[Array], rows: Rows, cache: RecurrentCache[Array]
    ) -> tuple[Array, RecurrentCache[Array]]:
        q, k, v, forget, beta = projections
        q, q_history = self.q_conv1d.forward(q, rows, cache.histories[0])
        k, k_history = self.k_conv1d.forward(k, rows, cache.histories[1])
        v, v_history = self.v_conv1d.forward(v, rows, cache.histories[2])
        a = forget + self.dt_bias[...]
        q = by_head(q, self.shape.key)
        k = by_head(k, self.shape.key)
        v = by_head(v, self.shape.value)
        a = by_head(a, self.shape.decays)
        g = log_decay(a, jnp.exp(self.A_log[...])[:, None], self.lower_bound)
        inputs = Inputs(l2_normalise(q), l2_normalise(k), v, g, jax.nn.sigmoid(beta))
        o, states = self.recur(inputs, cache.states, rows, self.lower_bound)
        return o, replace(cache, states=states, histories=(q_history, k_history, v_history))

    def cache_spec(self, drafts: int) -> RecurrentCache[CacheSpec]:
        shape = self.shape
        keys = shape.key_heads * shape.key
        convolved = keys, keys, shape.heads * shape.value
        reach = None, shape.conv_size - 1
        return RecurrentCache(
            per_sequence(("heads", shape.heads), (None, shape.key), (None, shape.value)),
            tuple(per_sequence(reach, ("heads", x), content="history") for x in convolved),
            replay_specs(drafts, (*convolved, shape.heads * shape.decays, shape.heads)),
        )

    def _decode_at_once(
        self,
        projections: Projections,
        gate: Array,
        norm: RMSNorm,
        rows: Rows,
        cache: RecurrentCache[Array],
    ) -> tuple[Array, RecurrentCache[Array]]:
        """Does all of `mix` in one kernel."""
        q, k, v, forget, beta = projections
        taps = self.q_conv1d.taps, self.k_conv1d.taps, self.v_conv1d.taps
        y, pools = decode_layer(
            TokenInputs((q, k, v), forget, gate, beta),
            LayerParameters(taps, self.dt_bias[...], self.A_log[...], norm.weight[...]),
            Pools(cache.states, cache.histories),
            rows,
            lower_bound=self.lower_bound,
            activation=self.output_gate,
            epsilon=norm.epsilon,
            dtype=self.dtype,
        )
        return y, replace(cache, states=pools.states, histories=pools.histories)
