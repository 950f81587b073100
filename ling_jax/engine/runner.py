"""Runs steps on the model. Their shapes come from a few buckets, so that compiling stops."""

import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from ling_jax.engine import programs
from ling_jax.engine.scheduler import Work
from ling_jax.kernels.rows import Rows
from ling_jax.model import Caches, Ling
from ling_jax.modules.step import CacheSize, Step
from sharding.devices import jit_on, to_host

SMALLEST_PREFILL = 32
BUCKET_RATIO = 4


def _bucket(size: int, smallest: int, largest: int) -> int:
    while smallest < size:
        smallest *= BUCKET_RATIO
    return max(size, min(smallest, largest))


class Runner:
    """Takes a batch for each data-parallel replica. Arrays hold the replicas' parts end to end."""

    def __init__(self, model: Ling, size: CacheSize, max_length: int, chunk: int) -> None:
        self._model, self._size, self._chunk = model, size, chunk
        self._table_width = -(-max_length // size.page_size)
        self._weights = programs.weights_of(model)
        self._forward, self._draft, self._logits = (
            jit_on(model.ops.mesh, programs.on_each_rank(model, program), donate_argnums=1)
            for program in (programs.forward, programs.draft, programs.logits)
        )
        self._compiled: set[object] = set()
        self.compile_seconds = 0.0
        self.reset()

    def reset(self) -> None:
        self.caches: Caches = ()  # freed first
        self.caches = self._model.empty_caches(self._size)

    def pack(self, batches: list[list[Work]]) -> Step:
        """One step for all replicas, which pad theirs to the same shape."""
        count = _bucket(max(map(len, batches)), 1, self._size.slots)
        if all(work.length == 1 for batch in batches for work in batch):
            tokens, stride = count, 1
        else:
            most = max(sum(work.length for work in batch) for batch in batches)
            tokens, stride = _bucket(most, SMALLEST_PREFILL, self._chunk), None
        steps = (self._pack_replica(batch, count, tokens, stride) for batch in batches)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *steps)

    def forward(self, step: Step) -> tuple[Array, np.ndarray]:
        """Every token's hidden state, and the logits [replica, row, vocab] after each row's end."""
        hidden, logits = self._call(self._forward, step)
        return hidden, self._by_replica(logits)

    def draft(self, hidden: Array, step: Step, batches: list[list[Work]]) -> Array:
        """The MTP layer's hidden states, for a step that has just run."""
        tokens = len(hidden) // len(batches)
        shifted: Any = np.concatenate([_token_ids(batch, tokens, 1) for batch in batches])
        return self._call(self._draft, hidden, replace(step, token_ids=shifted))

    def logits(self, hidden: Array) -> np.ndarray:
        """[replica, token, vocab]"""
        return self._by_replica(self._call(self._logits, hidden))

    def _pack_replica(self, batch: list[Work], count: int, tokens: int, stride: int | None) -> Step:
        """Padding rows have no tokens, and slots that `batch` does not use."""
        lengths, positions = np.zeros((2, count), np.int32)
        table = np.zeros((count, self._table_width), np.int32)
        for row, work in enumerate(batch):
            lengths[row], positions[row] = work.length, work.start
            table[row, : len(work.sequence.pages)] = work.sequence.pages
        used = [work.sequence.slot for work in batch]
        slots = np.array(used + sorted(set(range(self._size.slots)) - set(used)), np.int32)[:count]
        starts = np.arange(count) if stride else lengths.cumsum() - lengths
        rows: Any = (starts.astype(np.int32), lengths, positions, slots, stride)
        return Step(_token_ids(batch, tokens, 0), Rows(*rows), table)  # type: ignore[arg-type]

    def _by_replica(self, logits: Array) -> np.ndarray:
        return to_host(logits).reshape(self._model.ops.layout.dp, -1, logits.shape[1])

    def _call(self, function: Any, *arguments: Any) -> Any:
        """Compiles apart from running, so that reported speeds can leave that time out."""
        leaves, structure = jax.tree.flatten(arguments)
        key = function, structure, *(x.shape for x in leaves)
        if key not in self._compiled:
            started = time.perf_counter()
            function.lower(self._weights, self.caches, *arguments).compile()
            self.compile_seconds += time.perf_counter() - started
            self._compiled.add(key)
        results, self.caches = function(self._weights, self.caches, *arguments)
        return results


def _token_ids(batch: list[Work], size: int, shift: int) -> Any:
    flat, end = np.zeros(size, np.int32), 0
    for work in batch:
        ids = work.sequence.token_ids[work.start + shift : work.start + shift + work.length]
        flat[end : end + len(ids)] = ids
        end += work.length
    return flat
