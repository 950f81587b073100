"""Kimi Delta Attention (KDA; Kimi Linear, arXiv:2510.26692).

It is linear attention with a delta rule, and a learned decay for each key channel.
"""

from functools import partial

from flax import nnx
from jax import Array

from ling_jax.modules.basic import Linear, RMSNorm, project_together
from ling_jax.modules.convolution import ShortConvolution
from ling_jax.modules.delta_rule import DECAY_BIAS, DeltaRuleModule, DeltaRuleShape, Projections
from ling_jax.modules.parameters import UNQUANTISED, ZEROS, float32_parameter
from ling_jax.modules.recurrent import RecurrentCache
from ling_jax.modules.step import Step
from sharding.layout import Extent


class KDA(DeltaRuleModule):
    """A Kimi Delta Attention layer.

    Args:
        head_dim: The width of a head's keys, and of its values.
        conv_size: The tokens that the short convolutions span.
        lower_bound: The least log decay, which a sigmoid approaches. None is the unbounded
            softplus gate.
        low_rank_gates: The decay and output gates go through a bottleneck of `head_dim`.
        full_rank_output_gate: The output gate does not, whatever `low_rank_gates` says.
    """

    scope = "kda"
    output_gate = "sigmoid"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        conv_size: int = 4,
        lower_bound: float | None = -5.0,
        low_rank_gates: bool = False,
        full_rank_output_gate: bool = False,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.shape = DeltaRuleShape(num_heads, num_heads, head_dim, head_dim, head_dim, conv_size)
        self.lower_bound = lower_bound
        self.low_rank_gates = low_rank_gates
        self.low_rank_output_gate = low_rank_gates and not full_rank_output_gate
        channels = num_heads * head_dim
        to_heads = partial(Linear, hidden_size, axes=("embed", "heads"), rngs=rngs)
        convolution = partial(ShortConvolution, channels, conv_size, axis="heads", rngs=rngs)

        self.q_proj = to_heads(channels)
        self.k_proj = to_heads(channels)
        self.v_proj = to_heads(channels)
        self.q_conv1d = convolution()
        self.k_conv1d = convolution()
        self.v_conv1d = convolution()
        down = partial(Linear, hidden_size, head_dim, axes=("embed", "latent"), rngs=rngs)
        up = partial(Linear, head_dim, channels, axes=("latent", "heads"), rngs=rngs)
        if low_rank_gates:
            self.f_a_proj = down()
            self.f_b_proj = up()
        else:
            self.f_proj = to_heads(channels)
        if self.low_rank_output_gate:
            self.g_a_proj = down()
            self.g_b_proj = up()
        else:
            self.g_proj = to_heads(channels)
        self.b_proj = to_heads(num_heads, usage=UNQUANTISED)
        self.A_log = float32_parameter(("heads", num_heads), initialiser=ZEROS, rngs=rngs)
        self.dt_bias = float32_parameter(("heads", channels), initialiser=DECAY_BIAS, rngs=rngs)
        self.o_norm = RMSNorm(head_dim, epsilon=epsilon, rngs=rngs)
        self.o_proj = Linear(channels, hidden_size, axes=("heads", "embed"), rngs=rngs)

    def forward(
        self, x: Array, step: Step, cache: RecurrentCache[Array]
    ) -> tuple[Array, RecurrentCache[Array]]:
        f_proj = self.f_a_proj if self.low_rank_gates else self.f_proj
        g_proj = self.g_a_proj if self.low_rank_output_gate else self.g_proj
        q, k, v, beta, forget, gate = project_together(
            x, self.q_proj, self.k_proj, self.v_proj, self.b_proj, f_proj, g_proj
        )
        if self.low_rank_gates:
            forget = self.f_b_proj(forget)
        if self.low_rank_output_gate:
            gate = self.g_b_proj(gate)
        y, cache = self.mix(Projections(q, k, v, forget, beta), gate, self.o_norm, step, cache)
        return self.o_proj(y), cache

    def extents(self) -> list[Extent]:
        return [Extent("heads", self.num_heads, "attention heads")]
