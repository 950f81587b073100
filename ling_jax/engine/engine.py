"""The loop that joins the scheduler, the model and the sampler."""

import threading
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import jax
import numpy as np

import ascend_xla_backend as ascend
from ling_jax.engine.requests import Generation, Scoring
from ling_jax.engine.runner import Runner
from ling_jax.engine.scheduler import Scheduler, Work
from ling_jax.engine.sequence import Sequence
from ling_jax.errors import as_ling_errors
from ling_jax.model import Ling
from ling_jax.modules.step import CacheSize
from sharding import hosts

PAGE_SIZE = 128
MIN_POOL_TOKENS = 32768


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    prefill_chunk: int  # for each replica
    replicas: int = 1

    @property
    def cache_size(self) -> CacheSize:
        """Pages for one sequence of full length at least, shared by all that a replica runs."""
        each, slots = -(-self.max_model_len // PAGE_SIZE), -(-self.max_num_seqs // self.replicas)
        pages = max(each, min(each * slots, MIN_POOL_TOKENS // PAGE_SIZE))
        return CacheSize(slots, pages, PAGE_SIZE)


class Engine:
    def __init__(
        self, model: Ling, limits: Limits, forbidden_ids: np.ndarray, chip: ascend.Chip | None
    ) -> None:
        """`chip` is the one to emulate, unless an enclosing `ascend.emulate` names another."""
        size, chunk = limits.cache_size, limits.prefill_chunk
        self.runner = Runner(model, size, limits.max_model_len, chunk)
        # Each data-parallel replica has its own caches, and all take their steps together.
        self.schedulers = [
            Scheduler(size.slots, size.pages, size.page_size, chunk) for _ in range(limits.replicas)
        ]
        self._forbidden_ids, self._chip = forbidden_ids, chip
        self._lock = threading.Lock()

    def now(self) -> float:
        """Seconds on a clock that stands still while compiling."""
        return time.perf_counter() - self.runner.compile_seconds

    def submit(self, sequence: Sequence) -> None:
        if isinstance(sequence, Generation):
            sequence.times.append(self.now())
        min(self.schedulers, key=lambda scheduler: scheduler.load).add(sequence)

    @as_ling_errors()
    def step(self) -> None:
        """Advances everything that is running by a token, or by a chunk of its prompt."""
        with self._lock, self._backend():
            try:
                if any(batches := [scheduler.schedule() for scheduler in self.schedulers]):
                    self._run(batches)
            except BaseException:
                # The caches were donated to the step that failed, so their contents are gone.
                # Whatever is still wanted is fed again.
                for sequence in (x for scheduler in self.schedulers for x in scheduler.running):
                    sequence.computed = 0
                self.runner.reset()
                raise

    def _backend(self) -> AbstractContextManager[None]:
        return ascend.emulate(ascend.current_chip() or self._chip) if self._chip else nullcontext()

    def _run(self, batches: list[list[Work]]) -> None:
        step = self.runner.pack(batches)
        sequences = [work.sequence for batch in batches for work in batch]
        scored = sorted({x.drafts for x in sequences if isinstance(x, Scoring)})
        with hosts.together(scored, *jax.tree.leaves(step)):
            hidden, last_logits = self.runner.forward(step)
            kept: dict[bool, np.ndarray] = {}
            for drafts in scored:
                states = self.runner.draft(hidden, step, batches) if drafts else hidden
                kept[drafts] = self.runner.logits(states)

        for replica, batch in enumerate(batches):
            end = 0
            for work, logits in zip(batch, last_logits[replica], strict=False):
                sequence, start, end = work.sequence, end, end + work.length
                sequence.computed += work.length
                is_fed = sequence.computed == len(sequence.token_ids)
                if isinstance(sequence, Scoring):
                    sequence.logits[work.start :] = kept[sequence.drafts][replica, start:end]
                    sequence.finish_reason = "length" if is_fed else sequence.finish_reason
                elif isinstance(sequence, Generation) and is_fed:
                    sequence.times.append(self.now())
                    sequence.advance(logits, self._forbidden_ids)
