"""The gated activations of feed-forward layers.

Each is a hashable constant that maps the gate and the up branch to their product, in plain JAX.
So the same code serves XLA, the tiler and the inside of a Pallas kernel.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class SwiGlu:
    """Computes `silu(gate) * up` (Shazeer, arXiv:2002.05202).

    Attributes:
        limit: Caps the activated gate from above, and the up branch on both sides.
    """

    limit: float | None = None

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jax.nn.silu(gate)
        if self.limit is None:
            return gate * up
        return jnp.minimum(gate, self.limit) * jnp.clip(up, -self.limit, self.limit)


@dataclass(frozen=True)
class Situ:
    """Kimi K3's activation, `cap(gate) * sigmoid(gate) * cap(up)`.

    A cap of b is the smooth `b * tanh(x / b)`. An `up_cap` of None leaves that branch as it is.
    """

    gate_cap: float = 4.0
    up_cap: float | None = 25.0

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = _cap_smoothly(gate, self.gate_cap) * jax.nn.sigmoid(gate)
        return gate * (up if self.up_cap is None else _cap_smoothly(up, self.up_cap))


Activation = SwiGlu | Situ
SWIGLU = SwiGlu()


def _cap_smoothly(x: Array, cap: float) -> Array:
    return cap * jnp.tanh(x * (1 / cap))
