"""The dense feed-forward layer."""

from functools import partial

from flax import nnx
from jax import Array

from ling_jax.kernels.activation import SWIGLU, Activation
from ling_jax.kernels.rows import Rows
from ling_jax.modules.base import FeedForward
from ling_jax.modules.basic import Linear, project_together
from sharding.layout import Extent


class MLP(FeedForward):
    """Maps [..., hidden_size] to `down(activation(gate(x), up(x)))`.

    Args:
        activation: A `SwiGlu` or a `Situ`.
    """

    scope = "mlp"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Activation = SWIGLU,
        use_bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.intermediate_size = intermediate_size
        self.activation = activation
        linear = partial(Linear, use_bias=use_bias, rngs=rngs)
        self.gate_proj = linear(hidden_size, intermediate_size, axes=("embed", "mlp"))
        self.up_proj = linear(hidden_size, intermediate_size, axes=("embed", "mlp"))
        self.down_proj = linear(intermediate_size, hidden_size, axes=("mlp", "embed"))

    def forward(self, x: Array, rows: Rows) -> Array:
        return self.down_proj(self.activations(x))

    def activations(self, x: Array) -> Array:
        """Maps x [tokens, hidden_size] to the input of the down-projection."""
        gate, up = project_together(x, self.gate_proj, self.up_proj)
        return self.activation(gate, up)

    def extents(self) -> list[Extent]:
        return [Extent("mlp", self.intermediate_size, "channels of an MLP")]
