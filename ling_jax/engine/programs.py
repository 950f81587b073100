"""Defines what each rank runs in a step. The engine compiles it, and the planner traces it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import ascend_xla_backend as ascend
from ling_jax.engine.progress import CompileProgress
from ling_jax.kernels.rows import Rows
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.base import Stream
from ling_jax.modules.cache import Caches, CacheSpec
from ling_jax.modules.parameters import weight_specs
from ling_jax.modules.step import Patches, Step
from sharding import spmd
from sharding.partitioning import Partitioning

# It takes a model, its caches and a step's arrays, and returns results and the updated caches.
StepFunction = Callable[..., tuple[Any, Caches]]


@dataclass(frozen=True)
class Standalone:
    """A program that takes only its arguments, so a call does not pay to pass the weights."""

    function: Callable[..., Any]

    def __call__(self, weights: list[Array], caches: Caches, arguments: Any) -> tuple[Any, Caches]:
        return self.function(*arguments), caches

    @property
    def __name__(self) -> str:
        return self.function.__name__


def forward(
    model: CausalLM, caches: Caches, step: Step, *incoming: Stream
) -> tuple[tuple[Array, Array], Caches]:
    """Returns every token's hidden state, and the logits after each row's last.

    The last of several pipeline stages is given the stream from the one before.
    """
    hidden, caches = model.forward(step, caches, *incoming)
    return (hidden, model.head(_last(hidden, step.rows))), caches


def verify(
    model: CausalLM, caches: Caches, step: Step, *incoming: Stream
) -> tuple[tuple[Array, Array], Caches]:
    """Returns what `forward` does, but with the logits after every token, to verify drafts by."""
    hidden, caches = model.forward(step, caches, *incoming)
    return (hidden, model.head(hidden)), caches


def advance(
    model: CausalLM, caches: Caches, step: Step, *incoming: Stream
) -> tuple[Stream, Caches]:
    """Returns the stream that a pipeline stage hands to the next."""
    return model.advance(step, caches, *incoming)


def commit(model: CausalLM, caches: Caches, rows: Rows) -> tuple[None, Caches]:
    """Commits the accepted tokens in a stage before the last, where `propose` does that."""
    return None, model.commit(rows, caches)


def draft(
    model: CausalLM, caches: Caches, hidden: Array, step: Step
) -> tuple[tuple[Array, Array], Caches]:
    """Returns what `forward` does, for the multi-token prediction (MTP) layer."""
    drafted, caches = model.draft(hidden, step, caches)
    return (drafted, model.head(_last(drafted, step.rows))), caches


def propose(
    model: CausalLM, caches: Caches, hidden: Array, step: Step, wanted: Array
) -> tuple[Array, Caches]:
    """Commits a step whose rows are cut to the accepted tokens, and drafts the next ones.

    The MTP layer catches up with those tokens, then runs again on its own output for each further
    draft. `wanted` and the result are [rows, drafts]; an unwanted draft writes to no page.
    """
    if step.is_speculative:
        caches = model.commit(step.rows, caches)
    drafts: list[Array] = []
    for is_wanted in wanted.T:
        if drafts:
            rows = step.rows
            index = jnp.arange(rows.count, dtype=jnp.int32)
            ends = rows.positions + rows.lengths
            following = Rows(index, is_wanted.astype(jnp.int32), ends, rows.slots, stride=1)
            hidden = _last(hidden, rows)
            axes = None if step.axis_positions is None else _last(step.axis_positions, rows) + 1
            step = Step(drafts[-1], following, step.page_table, axis_positions=axes)
        (hidden, scores), caches = draft(model, caches, hidden, step)
        drafts.append(scores.argmax(-1).astype(jnp.int32))
    return jnp.stack(drafts, axis=1), caches


def encode_image(model: CausalLM, caches: Caches, patches: Patches) -> tuple[Array, Caches]:
    """Returns an image's features [tokens, hidden]."""
    return model.encode_image(patches), caches


def copy(model: CausalLM, caches: Caches, indices: Array, *, drafts: int) -> tuple[None, Caches]:
    """Copies a slot and a page in every layer. `indices` [1, 4] is a scheduler's `Copy`."""
    slots, pages = indices.reshape(2, 2)

    def copied(spec: CacheSpec, pool: Array) -> Array:
        pair = slots if spec.held == "per_sequence" else pages
        # As slices, XLA would fuse the two, and copy the whole pool to keep them apart.
        return pool.at[pair[1:]].set(pool[pair[:1]])

    return None, jax.tree.map(copied, model.cache_spec(drafts), caches)


def logits(model: CausalLM, caches: Caches, hidden: Array) -> tuple[Array, Caches]:
    """Returns the logits [token, vocab] of hidden states [token, hidden]."""
    return model.head(hidden), caches


def _last(x: Array, rows: Rows) -> Array:
    """Returns the entry of `x` for each row's last token, and zeros for a padding row."""
    return jnp.where(rows.lengths[:, None] > 0, x[rows.starts + rows.lengths - 1], 0)


def weights_of(model: CausalLM) -> list[Array]:
    """Returns the model's arrays as a flat list, which is how a step takes them."""
    return jax.tree.leaves(nnx.state(model))


def on_each_rank(model: CausalLM, function: StepFunction, drafts: int = 0) -> spmd.Function:
    """Returns `function` over the whole mesh, as `f(weights, caches, arguments)`, for tracing."""
    return spmd.partition(*_for_partitioner(model, function, drafts))


def jit_on_each_rank(model: CausalLM, function: StepFunction, drafts: int = 0) -> spmd.Function:
    """Jits `on_each_rank`, for caches that were sized for `drafts`. They are donated."""
    if model.backend == "ascend":
        return ascend_step(model, function, drafts)
    return spmd.jit_partitioned(*_for_partitioner(model, function, drafts))


def ascend_step(model: CausalLM, function: StepFunction, drafts: int = 0) -> "ascend.Jitted":
    """Returns `on_each_rank` as Executables, whose results stay on the runtime."""
    whole = on_each_rank(model, function, drafts)
    return ascend.jit(whole, donate_argnums=1, keep_on_device=True, progress=CompileProgress())


def _for_partitioner(
    model: CausalLM, function: StepFunction, drafts: int
) -> tuple[spmd.Function, Partitioning, spmd.Specs, spmd.Specs]:
    """Returns one rank's function, the partitioning, and the weights' and caches' specs."""
    if isinstance(function, Standalone):
        return function, model.partitioning, [], ()
    graph, state = nnx.split(model)
    structure = jax.tree.structure(state)

    def on_rank(weights: list[Array], caches: Caches, arguments: Any) -> tuple[Any, Caches]:
        model = nnx.merge(graph, jax.tree.unflatten(structure, weights))
        return function(model, caches, *arguments)

    on_rank.__name__ = getattr(function, "func", function).__name__
    partitioning = model.partitioning
    cache_specs = jax.tree.map(lambda x: partitioning.spec(x.axes), model.cache_spec(drafts))
    return on_rank, partitioning, weight_specs(state, partitioning), cache_specs
