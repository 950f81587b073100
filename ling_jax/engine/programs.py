"""What each rank runs in a step. The engine compiles these, and the planner reads them.

One shard_map holds the whole step. So a kernel sees only its rank's slices, XLA has no cause to
gather anything, and every collective is in the jaxpr.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ling_jax.model import Caches, Ling
from ling_jax.modules.step import CacheSize, Step
from sharding.axes import partition_spec

# From a model, its caches and a step's arrays, to results and the updated caches.
Program = Callable[..., tuple[Any, Caches]]


def forward(model: Ling, caches: Caches, step: Step) -> tuple[tuple[Array, Array], Caches]:
    """Every token's hidden state, and the logits after each row's last."""
    hidden, caches = model(step, caches)
    last = jnp.clip(step.rows.starts + step.rows.lengths - 1, 0, hidden.shape[0] - 1)
    return (hidden, model.logits(hidden[last])), caches


def draft(model: Ling, caches: Caches, hidden: Array, step: Step) -> tuple[Array, Caches]:
    return model.draft(hidden, step, caches)


def logits(model: Ling, caches: Caches, hidden: Array) -> tuple[Array, Caches]:
    return model.logits(hidden), caches


def weights_of(model: Ling) -> list[Any]:
    return jax.tree.leaves(nnx.state(model))


def on_each_rank(model: Ling, program: Program) -> Program:
    """`program` as a function of the model's weights, in place of the model.

    A step's arrays, and the results, are split among the replicas by their first dimension.
    """
    graph, state = nnx.split(model)
    structure = jax.tree.structure(state)

    def on_rank(weights: list[Array], caches: Caches, arguments: Any) -> Any:
        return program(nnx.merge(graph, jax.tree.unflatten(structure, weights)), caches, *arguments)

    run: Program = on_rank
    if model.ops.layout.devices > 1:
        held = weights_of(model), model.cache_shapes(CacheSize(slots=1, pages=1))
        weight_specs, cache_specs = jax.tree.map(lambda x: x.sharding.spec, held)
        tokens = partition_spec(["tokens"])
        run = jax.shard_map(
            on_rank,
            mesh=model.ops.mesh,
            in_specs=(weight_specs, cache_specs, tokens),
            out_specs=(tokens, cache_specs),
            check_vma=False,  # or every kernel would have to declare the axes that it varies over
        )

    def step(weights: list[Array], caches: Caches, *arguments: Any) -> Any:
        return run(weights, caches, arguments)

    step.__name__ = program.__name__
    return step
