"""The engine's loop: it schedules a step, runs the model and samples the next tokens."""

import threading
import traceback
from collections import deque
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import ascend_xla_backend as ascend
from ling_jax.engine.devices import JaxDevices
from ling_jax.engine.limits import Limits
from ling_jax.engine.micro_batches import micro_batches
from ling_jax.engine.requests import Generation, Scoring
from ling_jax.engine.runner import InFlight, Runner
from ling_jax.engine.sampler import Shortlist, joint_shortlist
from ling_jax.engine.scheduler import Batches, Copy, Plan, Scheduler, Work, choose_replica
from ling_jax.engine.sequence import Sequence
from ling_jax.errors import as_ling_errors
from ling_jax.images.processor import ImageProcessor
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import CacheSize
from ling_jax.modules.step import Step
from sharding import hosts


class _Pass(NamedTuple):
    """One pass through the model, with a micro-batch for each replica."""

    batches: Batches
    is_decode: bool

    @property
    def sequences(self) -> list[Sequence]:
        return [work.sequence for batch in self.batches for work in batch]

    @property
    def scored(self) -> list[bool]:
        """The values of `of_mtp` among its scoring sequences."""
        return sorted({x.of_mtp for x in self.sequences if isinstance(x, Scoring)})

    @property
    def shortlist(self) -> Shortlist | None:
        return joint_shortlist(x.sampler for x in self.sequences if isinstance(x, Generation))


def _passes(plans: list[Plan], stages: int) -> list[_Pass]:
    """Pairs up the replicas' micro-batches, those that decode and then those that prefill."""
    split = [micro_batches(plan, stages) for plan in plans]
    decodes = [[each.decode for each in own if each.decode] for own in split]
    prefills = [[each.prefill for each in own if each.prefill] for own in split]
    return [
        _Pass([batch or [] for batch in batches], is_decode)
        for kind, is_decode in ((decodes, True), (prefills, False))
        for batches in zip_longest(*kind)
    ]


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
        self.device = device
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
        with self._lock, self.device.context():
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
                with self.device.context():
                    self._step()
            except ascend.DeviceLost as error:
                self.failure = error
                self._end_all(str(error))
                raise

    def _step(self) -> None:
        in_flight: list[_Pass] = []
        try:
            while self._arrivals:
                sequence = self._arrivals.popleft()
                choose_replica(self.schedulers, sequence).add(sequence)
            plans = [scheduler.schedule() for scheduler in self.schedulers]
            for copies in zip_longest(*(plan.copies for plan in plans), fillvalue=Copy()):
                with hosts.together(copies):
                    self.runner.copy(list(copies))
            stages = len(self.runner.stages)
            passes = _passes(plans, stages)
            # One stage has nothing to overlap, so its decoded tokens do not wait for the prefill.
            for in_flight in [passes] if stages > 1 and passes else [[each] for each in passes]:
                self._run(in_flight)
        except ascend.DeviceLost:
            raise
        except BaseException as error:
            if isinstance(error, Exception):
                self._blame([sequence for each in in_flight for sequence in each.sequences], error)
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
        """Marks the sequences of failed passes as suspects, and ends those that already were."""
        reason = f"The model's step failed with {type(error).__name__}."
        if isinstance(error, ascend.DeviceError):
            reason = str(error)
        running = [sequence for scheduler in self.schedulers for sequence in scheduler.running]
        for sequence in dict.fromkeys(present or running):  # a prompt may be in several passes
            if sequence.is_suspect and isinstance(sequence, Generation):
                sequence.fail(reason)
            sequence.is_suspect = True

    def _run(self, passes: list[_Pass]) -> None:
        """Starts all the passes, so that the stages overlap, and then finishes each in turn."""
        steps = [
            self.runner.pack(each.batches, each.is_decode, [x.batches for x in passes[:number]])
            for number, each in enumerate(passes)
        ]
        scored = [each.scored for each in passes]
        shortlists = [each.shortlist for each in passes]
        counts = [shortlist.count if shortlist else 0 for shortlist in shortlists]
        with hosts.together(scored, counts, *jax.tree.leaves(steps)):
            in_flight = list(map(self.runner.forward, steps, shortlists))
            for each, started in zip(passes, in_flight, strict=True):
                self._finish(each, started)

    def _finish(self, done: _Pass, started: InFlight) -> None:
        """Gives the sequences of a pass their logits, and then their next drafts."""
        logits = self.runner.collect(started)
        for of_mtp in done.scored:
            self._score(started.hidden, started.step, done.batches, of_mtp)
        accepted = [
            [self._advance(work, rows[row]) for row, work in enumerate(batch)]
            for batch, rows in zip(done.batches, logits, strict=True)
        ]
        if self.limits.drafts:
            self._draft(started.hidden, started.step, accepted)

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
