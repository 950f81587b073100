"""Gated DeltaNet (Yang et al., arXiv:2412.06464), as Qwen3-Next has it.

It is linear attention with a delta rule, and one learned decay for each head.
"""

from functools import partial

from flax import nnx
from jax import Array

from ling_jax.errors import LingError
from ling_jax.modules.basic import Linear, RMSNorm, project_together
from ling_jax.modules.convolution import ShortConvolution
from ling_jax.modules.delta_rule import DECAY_BIAS, DeltaRuleModule, DeltaRuleShape, Projections
from ling_jax.modules.parameters import UNQUANTISED, ZEROS, float32_parameter
from ling_jax.modules.recurrent import RecurrentCache
from ling_jax.modules.step import Step
from sharding.layout import Extent


class GatedDeltaNet(DeltaRuleModule):
    """A gated delta rule layer, in which consecutive value heads share a query and a key.

    A layout splits the heads as far as its ranks divide the key heads, and replicates them over
    the rest.

    Args:
        num_key_heads: It must divide `num_value_heads`.
        conv_size: The tokens that the short convolutions span.
    """

    scope = "gdn"
    output_gate = "silu"
    lower_bound = None

    def __init__(
        self,
        hidden_size: int,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        conv_size: int = 4,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        if num_value_heads % num_key_heads:
            raise LingError(
                f"GatedDeltaNet was given {num_key_heads} key heads, which must divide its "
                f"{num_value_heads} value heads."
            )
        self.shape = DeltaRuleShape(
            num_key_heads, num_value_heads, key_dim, value_dim, 1, conv_size
        )
        keys = num_key_heads * key_dim
        values = num_value_heads * value_dim
        to_heads = partial(Linear, hidden_size, axes=("embed", "heads"), rngs=rngs)
        convolution = partial(ShortConvolution, width=conv_size, axis="heads", rngs=rngs)
        per_head = partial(float32_parameter, ("heads", num_value_heads), rngs=rngs)

        self.q_proj = to_heads(keys)
        self.k_proj = to_heads(keys)
        self.v_proj = to_heads(values)
        self.z_proj = to_heads(values)
        self.b_proj = to_heads(num_value_heads, usage=UNQUANTISED)
        self.a_proj = to_heads(num_value_heads, usage=UNQUANTISED)
        self.q_conv1d = convolution(keys)
        self.k_conv1d = convolution(keys)
        self.v_conv1d = convolution(values)
        self.A_log = per_head(initialiser=ZEROS)
        self.dt_bias = per_head(initialiser=DECAY_BIAS)
        self.norm = RMSNorm(value_dim, epsilon=epsilon, rngs=rngs)
        self.out_proj = Linear(values, hidden_size, axes=("heads", "embed"), rngs=rngs)

    def forward(
        self, x: Array, step: Step, cache: RecurrentCache[Array]
    ) -> tuple[Array, RecurrentCache[Array]]:
        q, k, v, z, beta, forget = project_together(
            x, self.q_proj, self.k_proj, self.v_proj, self.z_proj, self.b_proj, self.a_proj
        )
        y, cache = self.mix(Projections(q, k, v, forget, beta), z, self.norm, step, cache)
        return self.out_proj(y), cache

    def extents(self) -> list[Extent]:
        return [Extent("heads", self.shape.key_heads, "linear key heads", may_replicate=True)]
