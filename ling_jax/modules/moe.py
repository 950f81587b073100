"""The mixture of experts (MoE): a router, the routed experts, and an optional shared one."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array, lax

from ling_jax.errors import LingError
from ling_jax.kernels.activation import SWIGLU, Activation
from ling_jax.kernels.dense.api import project_exactly
from ling_jax.kernels.experts import reference
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.rows import Rows
from ling_jax.modules.base import FeedForward, Module
from ling_jax.modules.basic import Linear, RMSNorm
from ling_jax.modules.mlp import MLP
from ling_jax.modules.parameters import ZEROS, Usage, fan_in_uniform, float32_parameter, matrix
from sharding import exchange
from sharding.collectives import Group
from sharding.layout import Extent
from sharding.partitioning import PartialSum


@dataclass(frozen=True)
class Routing:
    """How a router turns its logits into experts and weights.

    Attributes:
        score: A softmax over all the experts, or a sigmoid of each.
        use_bias: A bias on each score steers the choice and stays out of the weights. It balances
            the load with no auxiliary loss (DeepSeek-V3, arXiv:2412.19437).
        groups, top_groups: The experts form equal groups, each scored by its best two, and only
            those of the best groups can be chosen.
        normalise: Divide the chosen experts' scores by their sum.
        scale: A factor on the weights.
    """

    score: Literal["softmax", "sigmoid"] = "softmax"
    use_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    normalise: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.score not in ("softmax", "sigmoid"):
            raise LingError(f"A routing's score is {self.score!r:.40}. Choose softmax or sigmoid.")


_SOFTMAX = Routing()


class Router(Module):
    """Chooses each token's experts, in float32 whatever the model's type."""

    def __init__(
        self, hidden_size: int, num_experts: int, top_k: int, routing: Routing, *, rngs: nnx.Rngs
    ) -> None:
        self.top_k = top_k
        self.routing = routing
        experts = None, num_experts
        self.weight = float32_parameter(
            experts, ("embed", hidden_size), initialiser=fan_in_uniform(hidden_size), rngs=rngs
        )
        if routing.use_bias:
            self.expert_bias = float32_parameter(experts, initialiser=ZEROS, rngs=rngs)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """Maps x [tokens, hidden] to each token's experts and their weights, both [tokens, k]."""
        routing = self.routing
        logits = project_exactly(x, self.weight[...], self.backend)
        scores = jax.nn.softmax(logits) if routing.score == "softmax" else jax.nn.sigmoid(logits)
        merits = lax.stop_gradient(scores + self.expert_bias[...] if routing.use_bias else scores)
        if routing.top_groups < routing.groups:
            merits = self._within_best_groups(merits)
        _, chosen = lax.top_k(merits, self.top_k)

        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if routing.normalise:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        return chosen, weights * routing.scale

    def _within_best_groups(self, merits: Array) -> Array:
        groups = rearrange(merits, "t (group e) -> t group e", group=self.routing.groups)
        best_two, _ = lax.top_k(groups, 2)
        _, best_groups = lax.top_k(best_two.sum(-1), self.routing.top_groups)
        own_group = np.arange(merits.shape[1], dtype=np.int32) // groups.shape[2]
        is_kept = (best_groups[..., None] == own_group).any(axis=1)
        return jnp.where(is_kept, merits, -jnp.inf)


class TokenGate(Module):
    """Maps x [tokens, hidden] to a sigmoid gate [tokens, 1], in float32."""

    def __init__(self, hidden_size: int, *, rngs: nnx.Rngs) -> None:
        self.weight = float32_parameter(
            (None, 1), ("embed", hidden_size), initialiser=fan_in_uniform(hidden_size), rngs=rngs
        )

    def __call__(self, x: Array) -> Array:
        return jax.nn.sigmoid(jnp.sum(x * self.weight[...], axis=-1, keepdims=True))


class Experts(Module):
    """Every routed expert's matrices, stacked."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        activation: Activation,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation = activation
        embed = "embed", hidden_size
        hidden = "expert_mlp", intermediate_size
        stack = partial(matrix, ("experts", num_experts), usage=Usage(indexed=True), rngs=rngs)
        self.gate_proj = stack(hidden, embed)
        self.up_proj = stack(hidden, embed)
        self.down_proj = stack(embed, hidden)

    def partial_sum(
        self, x: Array, routed_by: Array, rows: Rows, route: exchange.Router
    ) -> PartialSum:
        """Dispatches x [tokens, width] to its experts, and combines their weighted outputs.

        `routed_by` is what the router reads of the same tokens.
        """
        matrices = self.gate_proj.as_weight(), self.up_proj.as_weight(), self.down_proj.as_weight()
        # XLA can partition a product with every expert, but not a loop over the chosen ones.
        routed = partial(mix_experts, backend=self.backend)
        form = reference.mix_experts if self.partitioning.is_auto else routed
        mix = partial(form, matrices=matrices, activation=self.activation, dtype=self.dtype)
        experts = exchange.LocalExperts(matrices[0].shape[0], mix)

        # Where the sp ranks hold the same tokens, each takes a share, so that all get one result.
        layout = self.partitioning.ranks
        sharers = Group(layout, ()) if rows.whole else exchange.expert_ranks(layout, "sp")
        own = sharers.local_shard(x)
        is_real = sharers.local_shard(rows.locate(len(x)).is_real)
        tokens = exchange.Tokens(own, sharers.local_shard(routed_by), is_real)
        term = exchange.mix_across_ranks(layout, tokens, route, experts, self.dtype)
        term = sharers.all_gather(term)[: len(x)]
        return self.partitioning.partial_sum(term, "experts", "expert_mlp")


class LatentProjection(Module):
    """Takes tokens to the narrower width at which a latent MoE's routed experts work, and back.

    Both matrices are split as an MLP's are, since a copy on every rank would be large.

    Args:
        use_norm: The experts' weighted sum is RMS-normalised before it is widened.
    """

    def __init__(
        self,
        hidden_size: int,
        latent_size: int,
        *,
        use_norm: bool = True,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.latent_size = latent_size
        self.down_proj = Linear(hidden_size, latent_size, axes=("embed", "mlp"), rngs=rngs)
        self.norm = RMSNorm(latent_size, epsilon=epsilon, rngs=rngs) if use_norm else None
        self.up_proj = Linear(latent_size, hidden_size, axes=("mlp", "embed"), rngs=rngs)

    def narrow(self, x: Array) -> Array:
        """Maps x [tokens, hidden] to the experts' input [tokens, latent]."""
        own = self.down_proj(x).astype(self.dtype)
        return self.partitioning.group("mlp").all_gather(own, axis=1)

    def widen(self, routed: PartialSum) -> PartialSum:
        """Maps the experts' sum to [tokens, hidden]. The norm needs that sum complete."""
        total = self.partitioning.all_reduce(routed, wire=self.dtype)
        if self.norm:
            total = self.norm(total)
        return self.up_proj.partial_sum(self.partitioning.group("mlp").local_shard(total, axis=1))

    def extents(self) -> list[Extent]:
        return [Extent("mlp", self.latent_size, "channels of the experts' latent")]


class MoE(FeedForward):
    """A mixture-of-experts layer over [..., hidden_size]. No token is ever dropped.

    Args:
        intermediate_size: The hidden dimension of each routed expert.
        top_k: The experts that each token uses.
        shared_size: The hidden dimension of an expert that every token uses, or 0 for none.
        shared_gate: Multiplies the shared expert's output by a sigmoid gate for each token.
        activation, shared_activation: Those of the routed and the shared experts, as in `MLP`.
        latent: Narrows the routed experts. The router and the shared expert keep the full width.
    """

    scope = "moe"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        routing: Routing = _SOFTMAX,
        shared_size: int = 0,
        shared_gate: bool = False,
        activation: Activation = SWIGLU,
        shared_activation: Activation = SWIGLU,
        latent: LatentProjection | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        candidates = num_experts // routing.groups * routing.top_groups
        if not 1 <= top_k <= candidates:
            raise LingError(
                f"top_k is {top_k}, but a token has {candidates} experts to choose from."
            )
        self.intermediate_size = intermediate_size
        self.num_experts = num_experts
        self.experts_per_token = top_k
        self.gate = Router(hidden_size, num_experts, top_k, routing, rngs=rngs)
        self.latent = latent
        width = latent.latent_size if latent else hidden_size
        self.experts = Experts(width, intermediate_size, num_experts, activation, rngs=rngs)
        self.shared_experts = (
            MLP(hidden_size, shared_size, activation=shared_activation, rngs=rngs)
            if shared_size
            else None
        )
        self.shared_expert_gate = TokenGate(hidden_size, rngs=rngs) if shared_gate else None

    def forward(self, x: Array, rows: Rows) -> Array:
        inputs = self.latent.narrow(x) if self.latent else x
        routed = self.experts.partial_sum(inputs, x, rows, self._route)
        sums = [self.latent.widen(routed) if self.latent else routed]
        if shared := self.shared_experts:
            term, mesh_axes = shared.down_proj.partial_sum(shared.activations(x))
            gate = self.shared_expert_gate
            sums.append(PartialSum(term * gate(x) if gate else term, mesh_axes))
        return self.partitioning.all_reduce(*sums, wire=self.dtype)

    def extents(self) -> list[Extent]:
        return [
            Extent("experts", self.num_experts, "experts"),
            Extent("expert_mlp", self.intermediate_size, "channels of an expert"),
        ]

    def _route(self, x: Array, is_real: Array) -> tuple[Array, Array]:
        """Sends padding to no expert."""
        chosen, weights = self.gate(x)
        return jnp.where(is_real[:, None], chosen, self.num_experts), weights
