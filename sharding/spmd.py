"""The two partitioners, which turn one replica's function into one over the whole mesh.

The function is `f(weights, caches, arguments) -> (results, caches)`. Its arguments and results
hold the data-parallel replicas' parts end to end along their first dimension, as caches do.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

from sharding.devices import compiler_options
from sharding.errors import ShardingError
from sharding.partitioning import Partitioning

Specs = Any  # a pytree of PartitionSpec
Function = Callable[[Any, Any, Any], tuple[Any, Any]]


def partition(
    function: Function, partitioning: Partitioning, weight_specs: Specs, cache_specs: Specs
) -> Function:
    """Returns `function` over whole arrays, by the layout's partitioner. It is not yet jitted."""
    if partitioning.layout.pp > 1:
        raise ShardingError(
            f"This takes a step as one program, and under the layout {partitioning.layout} each "
            "stage has its own. Leave out pp and stages."
        )
    if partitioning.layout.devices == 1:
        return function
    if partitioning.is_auto:
        return _over_replicas(function, partitioning)
    # One shard_map holds the whole step. So a kernel sees only its rank's slices, XLA has no
    # cause to gather anything, and every collective is in the jaxpr.
    tokens = partitioning.spec(["tokens"])
    return jax.shard_map(
        function,
        mesh=partitioning.mesh,
        in_specs=(weight_specs, cache_specs, tokens),
        out_specs=(tokens, cache_specs),
        check_vma=False,  # or every kernel would have to declare the axes that it varies over
    )


def jit_partitioned(
    function: Function, partitioning: Partitioning, weight_specs: Specs, cache_specs: Specs
) -> jax.stages.Wrapped:
    """Partitions and jits `function`. Its caches are donated."""
    options: dict[str, Any] = {"compiler_options": compiler_options(partitioning.mesh)}
    if partitioning.is_auto and (mesh := partitioning.mesh):
        specs = weight_specs, cache_specs, partitioning.spec(["tokens"])
        weights, caches, tokens = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        options["in_shardings"] = weights, caches, tokens
        options["out_shardings"] = tokens, caches
    whole = partition(function, partitioning, weight_specs, cache_specs)
    return jax.jit(whole, donate_argnums=1, **options)


def _over_replicas(function: Function, partitioning: Partitioning) -> Function:
    """Each replica numbers its slots and pages from 0, so the replicas are a mapped axis."""
    replicas = partitioning.layout.dp
    if replicas == 1:
        return function

    def unstack(x: Array) -> Array:
        return x.reshape(replicas, len(x) // replicas, *x.shape[1:])

    def mapped(weights: Any, caches: Any, arguments: Any) -> tuple[Any, Any]:
        caches, arguments = jax.tree.map(unstack, (caches, arguments))
        results = jax.vmap(function, in_axes=(None, 0, 0))(weights, caches, arguments)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)

    return mapped
