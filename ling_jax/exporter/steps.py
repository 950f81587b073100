"""The two functions of an exported model: one reads a chunk of a prompt, and one decodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import ascend_xla_backend as ascend
from ling_jax.engine import programs
from ling_jax.engine.limits import Limits, page_size, pages_for
from ling_jax.kernels.rows import Rows
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import Caches, CacheSize
from ling_jax.modules.step import Step
from sharding import Layout

# The arrays of a `Step`, in the order in which the functions take them.
BATCH_ARRAYS = ("token_ids", "starts", "lengths", "positions", "slots", "page_table")


def greedy(model: CausalLM, caches: Caches, step: Step) -> tuple[tuple[Array, Array], Caches]:
    """Returns the logits after each row's last token, and the likeliest next token."""
    (_, logits), caches = programs.forward(model, caches, step)
    return (logits, logits.argmax(-1).astype(jnp.int32)), caches


@dataclass(frozen=True)
class Batches:
    """Makes the steps of one sequence, as main.cpp does. Every replica is given the same."""

    layout: Layout
    limits: Limits

    @property
    def pages(self) -> int:
        """The pages of a sequence of full length."""
        return pages_for(self.limits.max_model_len, self.layout)

    @property
    def cache_size(self) -> CacheSize:
        sequences = self.limits.sequences
        return CacheSize(sequences, sequences * self.pages, page_size(self.layout))

    def prefill(self, token_ids: Sequence[int], position: int) -> Step:
        """Returns one replica's step for a chunk of a prompt."""
        return self._step(
            token_ids, position, rows=1, tokens=self.limits.prefill_chunk, stride=None
        )

    def decode(self, token_id: int, position: int) -> Step:
        """Returns one replica's step for a token. The other rows are padding."""
        rows = self.limits.sequences
        return self._step([token_id], position, rows=rows, tokens=rows, stride=1)

    def for_every_replica(self, step: Step) -> Step:
        return jax.tree.map(lambda x: np.concatenate([x] * self.layout.dp), step)

    def _step(
        self, token_ids: Sequence[int], position: int, rows: int, tokens: int, stride: int | None
    ) -> Step:
        index = np.arange(rows)
        is_first = index == 0
        lengths = _as_argument(len(token_ids) * is_first)
        positions = _as_argument(position * is_first)
        starts = slots = _as_argument(index)
        padded = _as_argument(np.pad(token_ids, (0, tokens - len(token_ids))))
        table = _as_argument(np.arange(rows * self.pages).reshape(rows, self.pages))
        return Step(padded, Rows(starts, lengths, positions, slots, stride), table)


def _as_argument(x: np.ndarray) -> Array:
    """A step takes a host array in place of a JAX array."""
    return cast(Array, x.astype(np.int32))


def compile_step(
    function: "ascend.Jitted", model: CausalLM, batches: Batches, step: Step
) -> "ascend.Executable":
    """Returns one rank's Executable for steps of this one's shape."""
    caches = model.cache_shapes(batches.cache_size)
    return function.compile(programs.weights_of(model), caches, (batches.for_every_replica(step),))
