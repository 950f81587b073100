"""The loop that joins the scheduler, the model and the sampler."""

import threading
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

import ascend_xla_backend as ascend
from ling_jax.engine.requests import Generation, Scoring
from ling_jax.engine.runner import Runner
from ling_jax.engine.scheduler import Scheduler, Work
from ling_jax.engine.sequence import Sequence
from ling_jax.model import Ling
from ling_jax.modules.step import CacheSize

PAGE_SIZE = 128
MIN_POOL_TOKENS = 32768


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    prefill_chunk: int

    @property
    def cache_size(self) -> CacheSize:
        """Pages for one sequence of full length at least, shared by all that run together."""
        each = -(-self.max_model_len // PAGE_SIZE)
        pages = max(each, min(each * self.max_num_seqs, MIN_POOL_TOKENS // PAGE_SIZE))
        return CacheSize(self.max_num_seqs, pages, PAGE_SIZE)


class Engine:
    def __init__(
        self, model: Ling, limits: Limits, forbidden_ids: np.ndarray, chip: ascend.Chip | None
    ) -> None:
        """`chip` is the one to emulate, unless an enclosing `ascend.emulate` names another."""
        size, chunk = limits.cache_size, limits.prefill_chunk
        self.runner = Runner(model, size, limits.max_model_len, chunk)
        self.scheduler = Scheduler(size.slots, size.pages, size.page_size, chunk)
        self._forbidden_ids, self._chip = forbidden_ids, chip
        self._lock = threading.Lock()

    def now(self) -> float:
        """Seconds on a clock that stands still while compiling."""
        return time.perf_counter() - self.runner.compile_seconds

    def submit(self, sequence: Sequence) -> None:
        if isinstance(sequence, Generation):
            sequence.times.append(self.now())
        self.scheduler.add(sequence)

    def step(self) -> None:
        """Advances everything that is running by a token, or by a chunk of its prompt."""
        with self._lock, self._backend():
            try:
                if batch := self.scheduler.schedule():
                    self._run(batch)
            except BaseException:
                # The caches were donated to the step that failed, so their contents are gone.
                # Whatever is still wanted is fed again.
                for sequence in self.scheduler.running:
                    sequence.computed = 0
                self.runner.reset()
                raise

    def _backend(self) -> AbstractContextManager[None]:
        return ascend.emulate(ascend.current_chip() or self._chip) if self._chip else nullcontext()

    def _run(self, batch: list[Work]) -> None:
        step = self.runner.pack(batch)
        hidden, last_logits = self.runner.forward(step)
        kept: dict[bool, np.ndarray] = {}
        for drafts in {w.sequence.drafts for w in batch if isinstance(w.sequence, Scoring)}:
            states = self.runner.draft(hidden, step, batch) if drafts else hidden
            kept[drafts] = self.runner.logits(states)

        for work, start, logits in zip(batch, step.rows.starts, last_logits, strict=False):
            sequence = work.sequence
            sequence.computed += work.length
            is_fed = sequence.computed == len(sequence.token_ids)
            if isinstance(sequence, Scoring):
                sequence.logits[work.start :] = kept[sequence.drafts][start : start + work.length]
                sequence.finish_reason = "length" if is_fed else sequence.finish_reason
            elif isinstance(sequence, Generation) and is_fed:
                sequence.times.append(self.now())
                sequence.advance(logits, self._forbidden_ids)
