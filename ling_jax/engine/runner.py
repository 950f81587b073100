"""Runs steps on the model. Their shapes come from a few buckets, so that compiling stops."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from ling_jax.engine.scheduler import Work
from ling_jax.kernels.rows import Rows
from ling_jax.model import Caches, Ling
from ling_jax.modules.step import CacheSize, Step

SMALLEST_PREFILL = 32
BUCKET_RATIO = 4


def _bucket(size: int, smallest: int, largest: int) -> int:
    while smallest < size:
        smallest *= BUCKET_RATIO
    return max(size, min(smallest, largest))


def _forward(model: Ling, step: Step, caches: Caches) -> tuple[tuple[Array, Array], Caches]:
    hidden, caches = model(step, caches)
    last = jnp.clip(step.rows.starts + step.rows.lengths - 1, 0, hidden.shape[0] - 1)
    return (hidden, model.logits(hidden[last])), caches


class Runner:
    def __init__(self, model: Ling, size: CacheSize, max_length: int, chunk: int) -> None:
        self._model, self._size, self._chunk = model, size, chunk
        self._table_width = -(-max_length // size.page_size)
        graph, state = nnx.split(model)
        self._weights, structure = jax.tree.flatten(state)

        def jit(function: Callable[..., Any], **options: Any) -> Any:
            def with_model(weights: list[Array], *arguments: Any) -> Any:
                return function(
                    nnx.merge(graph, jax.tree.unflatten(structure, weights)), *arguments
                )

            with_model.__name__ = function.__name__
            return jax.jit(with_model, **options)

        self._forward = jit(_forward, donate_argnums=2)
        self._draft = jit(Ling.draft, donate_argnums=3)
        self._logits = jit(Ling.logits)
        self._compiled: set[object] = set()
        self.compile_seconds = 0.0
        self.reset()

    def reset(self) -> None:
        self.caches: Caches = ()  # freed first
        self.caches = self._model.empty_caches(self._size)

    def pack(self, batch: list[Work]) -> Step:
        """The step for `batch`. Its padding rows have no tokens, and slots that it does not use."""
        count = _bucket(len(batch), 1, self._size.slots)
        lengths, positions = np.zeros((2, count), np.int32)
        table = np.zeros((count, self._table_width), np.int32)
        for row, work in enumerate(batch):
            lengths[row], positions[row] = work.length, work.start
            table[row, : len(work.sequence.pages)] = work.sequence.pages
        used = [work.sequence.slot for work in batch]
        slots = np.array(used + sorted(set(range(self._size.slots)) - set(used)), np.int32)[:count]
        if lengths.max() == 1:
            tokens, stride, starts = count, 1, np.arange(count, dtype=np.int32)
        else:
            tokens, stride = _bucket(int(lengths.sum()), SMALLEST_PREFILL, self._chunk), None
            starts = lengths.cumsum(dtype=np.int32) - lengths
        rows: Any = (starts, lengths, positions, slots, stride)
        return Step(_token_ids(batch, tokens, 0), Rows(*rows), table)  # type: ignore[arg-type]

    def forward(self, step: Step) -> tuple[Array, np.ndarray]:
        """Every token's hidden state, and the logits after each row's last."""
        (hidden, logits), self.caches = self._call(self._forward, step, self.caches)
        return hidden, np.asarray(logits)

    def draft(self, hidden: Array, step: Step, batch: list[Work]) -> Array:
        """The MTP layer's hidden states, for a step that has just run."""
        shifted = replace(step, token_ids=_token_ids(batch, hidden.shape[0], 1))
        drafted, self.caches = self._call(self._draft, hidden, shifted, self.caches)
        return drafted

    def logits(self, hidden: Array) -> np.ndarray:
        return np.asarray(self._call(self._logits, hidden))

    def _call(self, function: Any, *arguments: Any) -> Any:
        """Compiles apart from running, so that reported speeds can leave that time out."""
        leaves, structure = jax.tree.flatten([x for x in arguments if x is not self.caches])
        key = function, structure, *(x.shape for x in leaves)
        if key not in self._compiled:
            started = time.perf_counter()
            function.lower(self._weights, *arguments).compile()
            self.compile_seconds += time.perf_counter() - started
            self._compiled.add(key)
        return function(self._weights, *arguments)


def _token_ids(batch: list[Work], size: int, shift: int) -> Any:
    flat, end = np.zeros(size, np.int32), 0
    for work in batch:
        ids = work.sequence.token_ids[work.start + shift : work.start + shift + work.length]
        flat[end : end + len(ids)] = ids
        end += work.length
    return flat
