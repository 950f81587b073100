"""Compiles the steps of the real model under a layout, with no devices and no weights."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ascend_xla_backend as ascend
from ascend_xla_backend.jax_types import PyTree, Shaped
from ascend_xla_backend.tuning.store import revision
from ling_jax.checkpoint.weights import describe_weights
from ling_jax.engine import programs
from ling_jax.engine.limits import page_size, pages_for
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import SHIPPED
from ling_jax.models.abstract import abstract_model
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import ModelConfig
from ling_jax.modules.cache import CacheSize
from ling_jax.modules.step import Step
from ling_jax.planner.formats import FORMATS, pack_weights
from ling_jax.planner.inputs import Deployment, Workload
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

    @property
    def is_speculative(self) -> bool:
        """Whether its rows end in drafts."""
        return self.is_decode and self.length > 1

    def step(self, vocabulary: int = 1) -> Step:
        """Returns the step's arrays, in which each row has its own slot and pages."""
        index = np.arange(self.rows, dtype=np.int32)
        lengths = np.full_like(index, self.length)
        positions = np.full_like(index, self.position)
        rows: Any = index * self.length, lengths, positions, index
        arrays: Any = (
            np.random.default_rng(0).integers(vocabulary, size=self.tokens, dtype=np.int32),
            Rows(*rows, stride=self.length if self.is_decode else None),  # type: ignore[misc]
            np.arange(self.rows * self.pages, dtype=np.int32).reshape(self.rows, -1),
        )
        return Step(*arrays, is_speculative=self.is_speculative)  # type: ignore[misc]


@dataclass(frozen=True)
class Pass:
    """One of the engine's programs on one batch, in an engine that makes `drafts` for each step."""

    program: programs.StepFunction
    batch: Batch
    drafts: int = 0


def prefill_passes(
    layout: Layout, workload: Workload, length: int, position: int, rows: int = 1
) -> list[Pass]:
    """Returns the passes that read one chunk of each of some prompts."""
    batch = Batch(rows, length, position, _table_width(layout, workload), is_decode=False)
    return _passes(batch, workload.drafts)


def decode_passes(
    layout: Layout, workload: Workload, rows: int | None = None, tokens: int | None = None
) -> list[Pass]:
    """Returns the passes of a decode step after which each sequence holds so many `tokens`.

    By default that is the fullest step, at the end of the context.
    """
    length = 1 + workload.drafts
    position = max(0, (tokens or workload.context) - length)
    pages = _table_width(layout, workload)
    batch = Batch(rows or workload.sequences(layout), length, position, pages, is_decode=True)
    return _passes(batch, workload.drafts)


def middle_chunk(prompt: int, size: int) -> int:
    """Returns the mean position of a prompt's full chunks, whose time is linear in it."""
    return max(0, prompt // size - 1) * size // 2


def _table_width(layout: Layout, workload: Workload) -> int:
    """Each draft after the first takes the MTP layer one token further."""
    return pages_for(workload.context + max(workload.drafts - 1, 0), layout)


def _passes(batch: Batch, drafts: int) -> list[Pass]:
    first = Pass(programs.verify if batch.is_speculative else programs.forward, batch, drafts)
    return [first, Pass(programs.propose, batch, drafts)] if drafts else [first]


def deployed_model(deployment: Deployment) -> CausalLM:
    """Returns the model as it would run on one stage's cards, with shapes in place of weights."""
    return _model(deployment.config, deployment.layout.of_one_stage, deployment.weights)


@lru_cache(maxsize=2)
def _model(config: ModelConfig, layout: Layout, weights: str) -> CausalLM:
    model = abstract_model(config, "ascend", "bfloat16", layout, abstract_mesh(layout))
    describe_weights(model)
    pack_weights(model, FORMATS[weights])
    return model


def for_every_replica(x: Shaped, layout: Layout) -> jax.ShapeDtypeStruct:
    """Returns the shape of every replica's x, laid end to end."""
    return jax.ShapeDtypeStruct((layout.dp * x.shape[0], *x.shape[1:]), x.dtype)


def arguments_of(deployment: Deployment, run: Pass) -> tuple[PyTree, PyTree, PyTree]:
    """Returns the shapes of a pass's weights and caches, and one replica's other arguments."""
    model = deployed_model(deployment)
    config = deployment.config
    batch = run.batch
    size = CacheSize(batch.rows, batch.rows * batch.pages, page_size(deployment.layout), run.drafts)
    arguments: tuple[PyTree, ...] = (batch.step(config.vocab_size),)
    if run.program is programs.propose:
        hidden = jax.ShapeDtypeStruct((batch.tokens, config.hidden_size), jnp.float32)
        arguments = hidden, *arguments, np.ones((batch.rows, run.drafts), bool)
    return programs.weights_of(model), model.cache_shapes(size), arguments


def shapes_of(deployment: Deployment, run: Pass) -> tuple[PyTree, PyTree, PyTree]:
    """Returns the shapes of a pass's arguments over the whole mesh."""
    weights, caches, arguments = arguments_of(deployment, run)
    layout = deployment.layout
    return weights, caches, jax.tree.map(lambda x: for_every_replica(x, layout), arguments)


def compile_pass(deployment: Deployment, run: Pass) -> ascend.Executable:
    """Returns one rank's Executable for a pass. Recent ones are kept."""
    # The position is data and not a shape, so one Executable serves for every position.
    anywhere = replace(run, batch=replace(run.batch, position=0))
    return _compile(deployment.as_compiled, anywhere, revision([SHIPPED]))


@lru_cache(maxsize=8)
def _compile(deployment: Deployment, run: Pass, schedules: Hashable) -> ascend.Executable:
    """`schedules` is only a key: an Executable holds those that were stored when it was made."""
    function = programs.ascend_step(deployed_model(deployment), run.program, run.drafts)
    with ascend.emulate(deployment.chip):
        return function.compile(*shapes_of(deployment, run))
