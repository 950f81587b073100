"""Feed-forward layers: the dense MLP, and the mixture of experts with its grouped router."""

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array, lax

from ling_jax.config import Config
from ling_jax.kernels.experts.reference import swiglu
from ling_jax.kernels.operations import Operations
from ling_jax.kernels.rows import Rows
from ling_jax.modules.basic import (
    IndexedMatrix,
    Linear,
    float32_parameter,
    matrix,
    project_together,
)
from sharding import exchange


class MLP(nnx.Module):
    def __init__(self, config: Config, ops: Operations, width: int, limit: float | None) -> None:
        embed, hidden = ("embed", config.hidden_size), ("mlp", width)
        self.gate_proj, self.up_proj = Linear(ops, embed, hidden), Linear(ops, embed, hidden)
        self.down_proj = Linear(ops, hidden, embed)
        self.limit = limit

    def __call__(self, x: Array) -> Array:
        return self.down_proj(self.hidden(x))

    def hidden(self, x: Array) -> Array:
        gate, up = project_together(x, self.gate_proj, self.up_proj)
        return swiglu(gate, up, self.limit)


class Router(nnx.Module):
    def __init__(self, config: Config, ops: Operations) -> None:
        self.config, self.ops = config, ops
        self.weight = float32_parameter((None, config.num_experts), ("embed", config.hidden_size))
        self.expert_bias = float32_parameter((None, config.num_experts))

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """Each token's experts and their weights, both [tokens, k]. All in float32."""
        config = self.config
        scores = jax.nn.sigmoid(self.ops.project_exactly(x, self.weight[...]))
        # The bias steers the choice, and stays out of the weights.
        biased = lax.stop_gradient(scores + self.expert_bias[...])
        groups = rearrange(biased, "t (group e) -> t group e", group=config.n_group)
        _, best_groups = lax.top_k(lax.top_k(groups, 2)[0].sum(-1), config.topk_group)
        kept = (best_groups[..., None] == jnp.arange(config.n_group)).any(axis=1)
        candidates = jnp.where(kept[..., None], groups, -jnp.inf).reshape(biased.shape)
        _, chosen = lax.top_k(candidates, config.num_experts_per_tok)

        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if config.num_experts_per_tok > 1:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        return chosen, weights * config.routed_scaling_factor


class Experts(nnx.Module):
    """Every routed expert's matrices, stacked."""

    def __init__(self, config: Config, ops: Operations, limit: float | None) -> None:
        self.ops, self.limit = ops, limit
        experts, embed = ("experts", config.num_experts), ("embed", config.hidden_size)
        hidden = ("expert_mlp", config.moe_intermediate_size)
        self.gate_proj = matrix(experts, hidden, embed, kind=IndexedMatrix)
        self.up_proj = matrix(experts, hidden, embed, kind=IndexedMatrix)
        self.down_proj = matrix(experts, embed, hidden, kind=IndexedMatrix)

    def __call__(self, x: Array, rows: Rows, route: exchange.Router) -> Array:
        matrices = self.gate_proj.get_value(), self.up_proj.get_value(), self.down_proj.get_value()
        return self.ops.mix_experts(x, rows, route, matrices, self.limit)


class MoE(nnx.Module):
    def __init__(self, config: Config, ops: Operations, layer: int) -> None:
        routed_limit, shared_limit = config.swiglu_limits(layer)
        self.ops, self.num_experts = ops, config.num_experts
        self.gate = Router(config, ops)
        self.experts = Experts(config, ops, routed_limit)
        width = config.shared_expert_size
        self.shared_experts = MLP(config, ops, width, shared_limit) if width else None

    def __call__(self, x: Array, rows: Rows) -> Array:
        """x and the result are [tokens, embed]. Padding goes to no expert."""
        term = self.experts(x, rows, self._route)
        if shared := self.shared_experts:  # one sum across the ranks serves both
            term += shared.down_proj.term(shared.hidden(x))
        return self.ops.add_terms(term, "mlp")

    def _route(self, x: Array, real: Array) -> tuple[Array, Array]:
        chosen, weights = self.gate(x)
        return jnp.where(real[:, None], chosen, self.num_experts), weights
