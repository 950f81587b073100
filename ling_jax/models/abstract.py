"""Builds a model as shapes alone, for a loader to fill in or the planner to trace."""

from collections.abc import Callable
from functools import lru_cache

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from ling_jax.errors import LingError
from ling_jax.kernels.backend import Backend
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import ModelConfig
from ling_jax.models.registry import family_of
from ling_jax.modules.base import configure, extents_of
from ling_jax.modules.parameters import State, counting_rngs
from sharding.layout import Extent, Layout
from sharding.partitioning import Partitioning


def abstract_model(
    config: ModelConfig,
    backend: Backend = "xla",
    dtype: DTypeLike = jnp.float32,
    layout: Layout | None = None,
    mesh: Mesh | AbstractMesh | None = None,
) -> CausalLM:
    """Returns a configured model whose parameters are ShapeDtypeStructs. It allocates nothing."""
    model = nnx.merge(*_traced(family_of(config).build, config), copy=True)
    model.config = config  # an equal config may have come from another file
    partitioning = Partitioning(layout or Layout(), mesh, extents_of(model))
    configure(model, backend, jnp.dtype(dtype), partitioning)
    return model


def with_config(model: CausalLM, config: ModelConfig) -> CausalLM:
    """Returns an abstract model of another config, which runs as `model` does."""
    partitioning = model.partitioning
    return abstract_model(
        config, model.backend, model.dtype, partitioning.layout, partitioning.mesh
    )


def extents(config: ModelConfig) -> tuple[Extent, ...]:
    """Returns what a layout must not cut through, in a model of this config."""
    return _extents(family_of(config).build, config)


@lru_cache(maxsize=8)
def _extents(build: Callable[..., CausalLM], config: ModelConfig) -> tuple[Extent, ...]:
    return extents_of(nnx.merge(*_traced(build, config)))


@lru_cache(maxsize=8)
def _traced(
    build: Callable[..., CausalLM], config: ModelConfig
) -> tuple[nnx.GraphDef[CausalLM], State]:
    def split() -> tuple[nnx.GraphDef[CausalLM], *tuple[State, ...]]:
        return nnx.split(build(config, rngs=counting_rngs(nnx.Rngs(0))), nnx.Param, ...)

    graph, parameters, others = jax.eval_shape(split)
    if others:
        path, _ = nnx.to_flat_state(others)[0]
        raise LingError(
            f"The {config.family} model holds an array, {'.'.join(map(str, path))}, that is not "
            "an nnx.Param, so no checkpoint can fill it. Make it one, or compute it in `forward`."
        )
    return graph, parameters
