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

from ling_jax.kernels.rows import Rows
from ling_jax.model import Caches, Ling
from ling_jax.modules.step import CacheSize, KdaCache, LayerCache, MlaCache, Step
from sharding.axes import partition_spec

# From a model, its caches and a step's arrays, to results and the updated caches.
Program = Callable[..., tuple[Any, Caches]]


def forward(model: Ling, caches: Caches, step: Step) -> tuple[tuple[Array, Array], Caches]:
    """Every token's hidden state, and the logits after each row's last."""
    hidden, caches = model(step, caches)
    return (hidden, model.logits(_last(hidden, step.rows))), caches


def verify(model: Ling, caches: Caches, step: Step) -> tuple[tuple[Array, Array], Caches]:
    """As `forward`, but with the logits after every token, to judge drafts by."""
    hidden, caches = model(step, caches)
    return (hidden, model.logits(hidden)), caches


def draft(
    model: Ling, caches: Caches, hidden: Array, step: Step
) -> tuple[tuple[Array, Array], Caches]:
    """As `forward`, for the MTP layer."""
    drafted, caches = model.draft(hidden, step, caches)
    return (drafted, model.logits(_last(drafted, step.rows))), caches


def propose(
    model: Ling, caches: Caches, hidden: Array, step: Step, wanted: Array
) -> tuple[Array, Caches]:
    """Settles a step whose rows are cut to the tokens that stand, and drafts the next ones.

    The MTP layer catches up with those tokens, then runs again on its own output for each further
    draft. `wanted` and the result are [rows, drafts]; an unwanted draft writes no latent.
    """
    if step.is_tentative:
        caches = model.commit(step.rows, caches)
    drafts: list[Array] = []
    for is_wanted in wanted.T:
        if drafts:
            rows = step.rows
            index, ends = jnp.arange(rows.count, dtype=jnp.int32), rows.positions + rows.lengths
            following = Rows(index, is_wanted.astype(jnp.int32), ends, rows.slots, stride=1)
            hidden, step = _last(hidden, rows), Step(drafts[-1], following, step.page_table)
        (hidden, scores), caches = draft(model, caches, hidden, step)
        drafts.append(scores.argmax(-1).astype(jnp.int32))
    return jnp.stack(drafts, axis=1), caches


def copy(model: Ling, caches: Caches, indices: Array) -> tuple[None, Caches]:
    """Copies a slot and a page in every layer. `indices` [1, 4] is a scheduler's `Copy`."""
    slots, pages = indices.reshape(2, 2)

    def move(pools: Any, pair: Array) -> Any:
        # As slices, XLA would fuse the two, and copy the whole pool to keep them apart.
        return jax.tree.map(lambda x: x.at[pair[1:]].set(x[pair[:1]]), pools)

    def copied(cache: LayerCache) -> Any:
        if isinstance(cache, KdaCache):
            return move(cache, slots)
        latents, keys = move((cache.pages, cache.index_keys), pages)
        return MlaCache(latents, keys, move(cache.recent, slots))

    return None, tuple(map(copied, caches))


def logits(model: Ling, caches: Caches, hidden: Array) -> tuple[Array, Caches]:
    return model.logits(hidden), caches


def _last(x: Array, rows: Rows) -> Array:
    return jnp.where(rows.lengths[:, None] > 0, x[rows.starts + rows.lengths - 1], 0)


def weights_of(model: Ling) -> list[Any]:
    return jax.tree.leaves(nnx.state(model))


def on_each_rank(model: Ling, program: Program, drafts: int = 0) -> Program:
    """`program` as a function of the model's weights, in place of the model.

    A step's arrays, and the results, are split among the replicas by their first dimension.
    `drafts` is the number that the caches were sized for.
    """
    graph, state = nnx.split(model)
    structure = jax.tree.structure(state)

    def on_rank(weights: list[Array], caches: Caches, arguments: Any) -> Any:
        return program(nnx.merge(graph, jax.tree.unflatten(structure, weights)), caches, *arguments)

    run: Program = on_rank
    if model.ops.layout.devices > 1:
        held = weights_of(model), model.cache_shapes(CacheSize(slots=1, pages=1, drafts=drafts))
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
