"""The engine's loop: it schedules a step, runs the model and samples the next tokens."""

import threading
import traceback
from collections import deque
from dataclasses import replace
from itertools import zip_longest

import jax
import numpy as np
from jax import Array

import ascend_xla_backend as ascend
from ling_jax.engine.devices import JaxDevices
from ling_jax.engine.limits import Limits
from ling_jax.engine.requests import Generation, Scoring
from ling_jax.engine.runner import Runner
from ling_jax.engine.sampler import joint_shortlist
from ling_jax.engine.scheduler import Batches, Copy, Scheduler, Work, choose_replica
from ling_jax.engine.sequence import Sequence
from ling_jax.errors import as_ling_errors
from ling_jax.images.processor import ImageProcessor
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import CacheSize
from ling_jax.modules.step import Step
from sharding import hosts


class Engine:
    """Runs many sequences through one model by continuous batching, on token ids and pixels.

    Any thread may submit a sequence, cancel one or take a step.
    """

    def __init__(
        self,
        model: CausalLM,
        size: CacheSize,
        limits: Limits,
        device: JaxDevices,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        self.limits = limits
        self.runner = Runner(model, size, limits, device, image_processor)
        # Each data-parallel replica has its own caches, and all take their steps together.
        self.schedulers = [Scheduler(size, limits) for _ in range(limits.replicas)]
        self._arrivals: deque[Sequence] = deque()
        self.failure: ascend.DeviceLost | None = None  # why it can take no more steps
        self._device = device
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        """Whether no sequence is running or waiting."""
        if self._arrivals:
            return False
        if self.failure:
            return True
        return not any(scheduler.running or scheduler.waiting for scheduler in self.schedulers)

    def submit(self, sequence: Sequence) -> None:
        """Queues a sequence for the next step."""
        if isinstance(sequence, Generation):
            sequence.times.append(self.runner.now())
        self._arrivals.append(sequence)

    @as_ling_errors()
    def warm_up(self) -> None:
        """Compiles every shape of step ahead of time."""
        with self._lock, self._device.context():
            self.runner.warm_up()

    @as_ling_errors()
    def step(self) -> None:
        """Advances every running sequence by one token or more, or by a chunk of its prompt.

        Decode and prefill are separate passes, so a token runs through the same kernels whatever
        else is in the batch. If a step raises an exception, the engine can still be used. A
        sequence that is in two failed steps ends with an error.

        Only the loss of a card, with the weights on it, ends every sequence and the engine too.
        """
        with self._lock:
            try:
                if self.failure:
                    raise self.failure.with_traceback(None)
                with self._device.context():
                    self._step()
            except ascend.DeviceLost as error:
                self.failure = error
                self._end_all(str(error))
                raise

    def _step(self) -> None:
        batches: Batches = []
        try:
            while self._arrivals:
                sequence = self._arrivals.popleft()
                choose_replica(self.schedulers, sequence).add(sequence)
            plans = [scheduler.schedule() for scheduler in self.schedulers]
            for copies in zip_longest(*(plan.copies for plan in plans), fillvalue=Copy()):
                with hosts.together(copies):
                    self.runner.copy(list(copies))
            batches = [plan.decode for plan in plans]
            if any(batches):
                self._run(batches, is_decode=True)
            batches = [plan.prefill for plan in plans]
            if any(batches):
                self._run(batches, is_decode=False)
        except ascend.DeviceLost:
            raise
        except BaseException as error:
            if isinstance(error, Exception):
                self._blame([work.sequence for batch in batches for work in batch], error)
            # The caches were donated to the pass that failed, so their contents are gone.
            for scheduler in self.schedulers:
                scheduler.restart()
            traceback.clear_frames(error.__traceback__)  # they hold the old caches' memory
            try:
                self.runner.reset()
            except ascend.DeviceError as second:
                raise ascend.DeviceLost(second.problem, fix=second.fix) from None
            raise

    def _end_all(self, reason: str) -> None:
        """Ends with an error every reply that has not finished."""
        sequences = [x for scheduler in self.schedulers for x in scheduler.running]
        sequences += (x for scheduler in self.schedulers for x in scheduler.waiting)
        while self._arrivals:
            sequences.append(self._arrivals.popleft())
        for sequence in sequences:
            if isinstance(sequence, Generation) and not sequence.finish_reason:
                sequence.fail(reason)

    def _blame(self, present: list[Sequence], error: Exception) -> None:
        """Marks the sequences of a failed pass as suspects, and ends those that already were."""
        reason = f"The model's step failed with {type(error).__name__}."
        if isinstance(error, ascend.DeviceError):
            reason = str(error)
        running = [sequence for scheduler in self.schedulers for sequence in scheduler.running]
        for sequence in present or running:
            if sequence.is_suspect and isinstance(sequence, Generation):
                sequence.fail(reason)
            sequence.is_suspect = True

    def _run(self, batches: Batches, is_decode: bool) -> None:
        """Runs one pass over a batch for each replica, and gives the sequences their logits."""
        step = self.runner.pack(batches, is_decode)
        sequences = [work.sequence for batch in batches for work in batch]
        scorings = [sequence for sequence in sequences if isinstance(sequence, Scoring)]
        scored = sorted({scoring.of_mtp for scoring in scorings})
        shortlist = joint_shortlist(x.sampler for x in sequences if isinstance(x, Generation))
        with hosts.together(scored, shortlist.count if shortlist else 0, *jax.tree.leaves(step)):
            hidden, logits = self.runner.forward(step, shortlist)
            for of_mtp in scored:
                self._score(hidden, step, batches, of_mtp)
            accepted = [
                [self._advance(work, rows[row]) for row, work in enumerate(batch)]
                for batch, rows in zip(batches, logits, strict=True)
            ]
            if self.limits.drafts:
                self._draft(hidden, step, accepted)

    def _score(self, hidden: Array, step: Step, batches: Batches, of_mtp: bool) -> None:
        """Computes every token's logits for the scoring sequences of a pass."""
        logits = self.runner.logits(hidden, step, batches, of_mtp)
        starts = np.reshape(step.rows.starts, (len(batches), -1))
        for replica, batch in enumerate(batches):
            for work, start in zip(batch, starts[replica], strict=False):
                if isinstance(work.sequence, Scoring) and work.sequence.of_mtp == of_mtp:
                    work.sequence.keep(work.start, logits[replica, start : start + work.length])

    def _advance(self, work: Work, logits: np.ndarray) -> Work:
        """Gives a sequence its logits [token, vocab]. Returns `work` without rejected drafts."""
        sequence = work.sequence
        if isinstance(sequence, Generation):
            work = replace(work, length=sequence.advance(work.length, logits, self.runner.now()))
        sequence.computed += work.length
        return work

    def _draft(self, hidden: Array, step: Step, accepted: Batches) -> None:
        """Commits the accepted tokens to the caches, and proposes the next step's drafts."""
        counts = [[self._drafts_wanted(work) for work in batch] for batch in accepted]
        drafts = self.runner.propose(hidden, step, accepted, counts).tolist()
        for replica, batch in enumerate(accepted):
            for row, work in enumerate(batch):
                work.sequence.drafts = drafts[replica][row][: counts[replica][row]]

    def _drafts_wanted(self, work: Work) -> int:
        """Returns how many drafts a sequence can use in its next step."""
        sequence = work.sequence
        length = len(sequence.token_ids)
        is_next = sequence.is_decoding and sequence.computed == length - 1
        if not (isinstance(sequence, Generation) and is_next and work.length):
            return 0
        return max(0, min(self.limits.drafts, sequence.max_length - length - 1))
