"""The loop that joins the scheduler, the model and the sampler."""

import threading
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import zip_longest

import jax
import numpy as np
from jax import Array

import ascend_xla_backend as ascend
from ling_jax.engine.limits import Limits
from ling_jax.engine.requests import Generation, Scoring
from ling_jax.engine.runner import Batches, Runner
from ling_jax.engine.scheduler import Copy, Scheduler, Work
from ling_jax.engine.sequence import Sequence
from ling_jax.errors import as_ling_errors
from ling_jax.model import Ling
from ling_jax.modules.step import CacheSize, Step
from sharding import hosts


class Engine:
    """Any thread may submit a sequence, cancel one, or take a step."""

    def __init__(
        self, model: Ling, size: CacheSize, limits: Limits, chip: ascend.Chip | None
    ) -> None:
        """`chip` is the one to emulate, unless an enclosing `ascend.emulate` names another."""
        self.limits, self.runner = limits, Runner(model, size, limits)
        # Each data-parallel replica has its own caches, and all take their steps together.
        self.schedulers = [Scheduler(size, limits) for _ in range(limits.replicas)]
        self._arrivals: deque[Sequence] = deque()
        self._chip, self._lock = chip, threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._arrivals and not any(x.running or x.waiting for x in self.schedulers)

    def now(self) -> float:
        """Seconds on a clock that stands still while compiling."""
        return time.perf_counter() - self.runner.compile_seconds

    def submit(self, sequence: Sequence) -> None:
        if isinstance(sequence, Generation):
            sequence.times.append(self.now())
        self._arrivals.append(sequence)

    def warm_up(self) -> None:
        with self._lock, self._backend():
            self.runner.warm_up()

    @as_ling_errors()
    def step(self) -> None:
        """Advances everything that is running by a token or more, or by a chunk of its prompt.

        Decoding and prefill take a pass each, so a token's kernels do not depend on its company.
        If this raises, the engine can go on. A sequence that fails alone twice ends in an error.
        """
        with self._lock, self._backend():
            batches: Batches = []
            try:
                while self._arrivals:
                    self._place(self._arrivals.popleft())
                plans = [scheduler.schedule() for scheduler in self.schedulers]
                for copies in zip_longest(*(plan.copies for plan in plans), fillvalue=Copy()):
                    with hosts.together(copies):
                        self.runner.copy(list(copies))
                if any(batches := [plan.decode for plan in plans]):
                    self._run(batches, is_decode=True)
                if any(batches := [plan.prefill for plan in plans]):
                    self._run(batches, is_decode=False)
            except BaseException as error:
                if isinstance(error, Exception):
                    self._blame([work.sequence for batch in batches for work in batch], error)
                # The caches were donated to the pass that failed, so their contents are gone.
                for scheduler in self.schedulers:
                    scheduler.restart()
                self.runner.reset()
                raise

    def _backend(self) -> AbstractContextManager[None]:
        return ascend.emulate(ascend.current_chip() or self._chip) if self._chip else nullcontext()

    def _place(self, sequence: Sequence) -> None:
        """On a replica with room that has most of its prompt, or else on the least busy."""

        def cost(scheduler: Scheduler) -> tuple[bool, int]:
            found, load = scheduler.prefixes.longest(sequence.token_ids), scheduler.load
            has_most = found is not None and 2 * found.length > len(sequence.token_ids)
            return not (has_most and load < scheduler.most_running), load

        chosen = min(self.schedulers, key=cost) if self.limits.replicas > 1 else self.schedulers[0]
        chosen.add(sequence)

    def _blame(self, present: list[Sequence], error: Exception) -> None:
        for sequence in present or [x for each in self.schedulers for x in each.running]:
            if sequence.is_suspect and isinstance(sequence, Generation):
                sequence.fail(f"The model's step failed with {type(error).__name__}.")
            sequence.is_suspect = True

    def _run(self, batches: Batches, is_decode: bool) -> None:
        step = self.runner.pack(batches, is_decode)
        sequences = [work.sequence for batch in batches for work in batch]
        scored = sorted({x.of_mtp for x in sequences if isinstance(x, Scoring)})
        with hosts.together(scored, *jax.tree.leaves(step)):
            hidden, logits = self.runner.forward(step)
            for of_mtp in scored:
                self._score(hidden, step, batches, of_mtp)
            kept = [
                [self._advance(work, rows[row]) for row, work in enumerate(batch)]
                for batch, rows in zip(batches, logits, strict=True)
            ]
            if self.limits.drafts:
                self._draft(hidden, step, kept)

    def _score(self, hidden: Array, step: Step, batches: Batches, of_mtp: bool) -> None:
        logits = self.runner.logits(hidden, step, batches, of_mtp)
        starts = np.reshape(step.rows.starts, (len(batches), -1))
        for replica, batch in enumerate(batches):
            for work, start in zip(batch, starts[replica], strict=False):
                if isinstance(work.sequence, Scoring) and work.sequence.of_mtp == of_mtp:
                    work.sequence.keep(work.start, logits[replica, start : start + work.length])

    def _advance(self, work: Work, logits: np.ndarray) -> Work:
        """Gives a sequence its logits [token, vocab]. Returns the part of `work` that stands."""
        sequence = work.sequence
        if isinstance(sequence, Generation):
            work = replace(work, length=sequence.advance(work.length, logits, self.now()))
        sequence.computed += work.length
        return work

    def _draft(self, hidden: Array, step: Step, kept: Batches) -> None:
        counts = [[self._drafts_wanted(work) for work in batch] for batch in kept]
        drafts = self.runner.propose(hidden, step, kept, counts).tolist()
        for replica, batch in enumerate(kept):
            for row, work in enumerate(batch):
                work.sequence.drafts = drafts[replica][row][: counts[replica][row]]

    def _drafts_wanted(self, work: Work) -> int:
        sequence, length = work.sequence, len(work.sequence.token_ids)
        is_next = sequence.is_decoding and sequence.computed == length - 1
        if not (isinstance(sequence, Generation) and is_next and work.length):
            return 0
        return max(0, min(self.limits.drafts, sequence.max_length - length - 1))
