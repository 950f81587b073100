"""Traces the real model under a layout, with no devices and no weights."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ascend_xla_backend as ascend
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.tuning.store import revision
from ling_jax.checkpoint.weights import describe_weights
from ling_jax.engine import programs
from ling_jax.engine.limits import page_size
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import SHIPPED
from ling_jax.models.abstract import abstract_model
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import CacheSize
from ling_jax.modules.step import Step
from ling_jax.planner.graph import Role, Value, flatten, size_of
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.tasks import Task, find_tasks
from sharding import Layout
from sharding.devices import abstract_mesh


@dataclass(frozen=True)
class Batch:
    """A replica's step, in which `rows` sequences of `position` tokens each add `length` more."""

    rows: int
    length: int
    position: int
    pages: int  # for each row
    is_decode: bool

    @property
    def tokens(self) -> int:
        """The number of tokens in the step."""
        return self.rows * self.length

    def step(self) -> Step:
        """Returns the step's arrays, in which each row has its own slot and pages."""
        index = np.arange(self.rows, dtype=np.int32)
        lengths = np.full_like(index, self.length)
        positions = np.full_like(index, self.position)
        rows: Any = index * self.length, lengths, positions, index
        arrays: Any = (
            np.zeros(self.tokens, np.int32),
            Rows(*rows, stride=self.length if self.is_decode else None),  # type: ignore[misc]
            np.arange(self.rows * self.pages, dtype=np.int32).reshape(self.rows, -1),
        )
        return Step(*arrays)


@dataclass(frozen=True, eq=False)
class Trace:
    """What one rank does in one step."""

    tasks: list[Task]
    step_values: list[Value]  # the Step's leaves
    results: list[Value]


@lru_cache(maxsize=2)
def deployed_model(deployment: Deployment) -> CausalLM:
    """Returns the model as it would run on the cards, with its weights described in bfloat16."""
    layout = deployment.layout
    model = abstract_model(deployment.config, "ascend", "bfloat16", layout, abstract_mesh(layout))
    describe_weights(model)
    return model


def for_every_replica(x: Shaped, layout: Layout) -> jax.ShapeDtypeStruct:
    """Returns the shape of every replica's x, laid end to end."""
    return jax.ShapeDtypeStruct((layout.dp * x.shape[0], *x.shape[1:]), x.dtype)


def trace(deployment: Deployment, program: programs.StepFunction, batch: Batch) -> Trace:
    """Returns the tasks of one rank in one run of `program`. Recent traces are cached."""
    # The position is data and not a shape, so one trace serves for every position.
    return _cached_trace(deployment, program, replace(batch, position=0), revision([SHIPPED]))


@lru_cache(maxsize=8)
def _cached_trace(
    deployment: Deployment, program: programs.StepFunction, batch: Batch, schedules: Hashable
) -> Trace:
    """`schedules` is only a key: a trace holds the schedules that were stored when it was made."""
    return trace_afresh(deployment, program, batch)


def trace_afresh(deployment: Deployment, program: programs.StepFunction, batch: Batch) -> Trace:
    """Returns what `trace` does, but always runs the model's code."""
    model = deployed_model(deployment)
    layout = deployment.layout
    size = CacheSize(batch.rows, batch.rows * batch.pages, page_size(layout))
    persistent = programs.weights_of(model), model.cache_shapes(size)
    hidden = jax.ShapeDtypeStruct((batch.tokens, deployment.config.hidden_size), jnp.float32)
    given = [hidden] if program is programs.draft else []
    arguments = jax.tree.map(lambda x: for_every_replica(x, layout), [*given, batch.step()])
    with ascend.emulate(deployment.chip):
        jaxpr = jax.make_jaxpr(programs.on_each_rank(model, program))(*persistent, arguments).jaxpr

    # The token ids come first in a Step. Activations follow from them, and not from the rest.
    step_leaves = len(jax.tree.leaves(arguments[-1]))
    roles: list[Role] = ["persistent"] * len(jax.tree.leaves(persistent))
    roles += ["activation"] * (len(given) + 1)
    roles += ["index"] * (step_leaves - 1)
    if layout.devices > 1:
        [partitioned] = jaxpr.eqns
        jaxpr = partitioned.params["jaxpr"]
        roles[:0] = ["index"] * (len(jaxpr.invars) - len(roles))  # constants go first
    inputs = [Value(size_of(x), role) for x, role in zip(jaxpr.invars, roles, strict=True)]
    nodes, results = flatten(jaxpr, inputs)
    return Trace(find_tasks(nodes, results, layout), inputs[-step_leaves:], results)
