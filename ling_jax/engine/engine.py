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
from ling_jax.engine.drawing import Draws
from ling_jax.engine.limits import Limits
from ling_jax.engine.passes import Pass, passes_for
from ling_jax.engine.requests import Generation, Scoring
from ling_jax.engine.run_ahead import link
from ling_jax.engine.runner import InFlight, Runner
from ling_jax.engine.scheduler import Batches, Copy, Scheduler, Work, choose_replica
from ling_jax.engine.sequence import Sequence
from ling_jax.engine.speculation import Prediction
from ling_jax.errors import as_ling_errors
from ling_jax.images.processor import ImageProcessor
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import CacheSize
from ling_jax.modules.step import Step
from sharding import hosts


class _Started(NamedTuple):
    """A pass that is on the devices. If it is awaited, the next may start before it ends."""

    plan: Pass
    in_flight: InFlight
    is_awaited: bool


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
        forbidden_ids: np.ndarray,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        self.limits = limits
        self.runner = Runner(model, size, limits, device, forbidden_ids, image_processor)
        # Each data-parallel replica has its own caches, and all take their steps together.
        self.schedulers = [Scheduler(size, limits) for _ in range(limits.replicas)]
        self._arrivals: deque[Sequence] = deque()
        self._started: deque[_Started] = deque()  # between steps, at most one decode pass
        self._at_risk: list[Pass] = []  # those that an exception would now be blamed on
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

        If it can, it leaves its decode pass running, and gives out the tokens of the one before.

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
        self._at_risk = []
        try:
            while self._arrivals:
                sequence = self._arrivals.popleft()
                choose_replica(self.schedulers, sequence).add(sequence)
            plans = [scheduler.schedule() for scheduler in self.schedulers]
            for copies in zip_longest(*(plan.copies for plan in plans), fillvalue=Copy()):
                with hosts.together(copies):
                    self.runner.copy(list(copies))
            stages = len(self.runner.stages)
            passes = passes_for(plans, stages, self.runner.methods)
            # One stage takes its passes in turn, so its decoded tokens do not wait for the prefill.
            for group in [passes] if stages > 1 or not passes else [[each] for each in passes]:
                self._run(group)
        except ascend.DeviceLost:
            raise
        except BaseException as error:
            while self._started:
                for work in self._started.pop().plan.works:
                    work.sequence.awaited = 0
            if isinstance(error, Exception):
                self._blame([work.sequence for each in self._at_risk for work in each.works], error)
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
            is_at_fault = sequence.is_suspect and not sequence.finish_reason
            if is_at_fault and isinstance(sequence, Generation):
                sequence.fail(reason)
            sequence.is_suspect = True

    def _run(self, passes: list[Pass]) -> None:
        """Starts all the passes, so that the stages overlap, and then finishes each in turn.

        A pass that was left running is finished once they have started.
        """
        self._at_risk = passes
        steps = [
            self.runner.pack(each.batches, each.is_decode, [x.batches for x in passes[:number]])
            for number, each in enumerate(passes)
        ]
        draws = list(map(Pass.draws, passes, steps))
        wanted = [(each.scored, each.wants_logits) for each in passes]
        arrays, structure = jax.tree.flatten((steps, draws))
        with hosts.together(wanted, structure, *arrays):
            for each, step, own_draws in zip(passes, steps, draws, strict=True):
                self._start(each, step, own_draws)
            self._at_risk = [each.plan for each in self._started]
            left_running = bool(passes) and self._started[-1].is_awaited
            while len(self._started) > left_running:
                self._finish(self._started[0])
                self._started.popleft()
                self._at_risk = self._at_risk[1:]

    def _start(self, plan: Pass, step: Step, draws: Draws | None) -> None:
        """Starts a pass, and counts its tokens as computed."""
        links = drawn = None
        if self.runner.runs_ahead and plan.is_decode and self._started:
            [last] = self._started
            links = link(plan.batches, step.rows.count, last.plan.rows)
            drawn = last.in_flight.tokens
        in_flight = self.runner.forward(step, draws, plan.wants_logits, links, drawn)
        is_awaited = self.runner.runs_ahead and plan.can_feed_next
        self._started.append(_Started(plan, in_flight, is_awaited))
        for work in plan.works:
            work.sequence.computed += work.length
            work.sequence.awaited += is_awaited

    def _finish(self, started: _Started) -> None:
        """Gives the sequences of a pass their predictions, and then their next drafts."""
        plan, in_flight, is_awaited = started
        results = self.runner.collect(in_flight)
        for of_mtp in plan.scored:
            self._score(in_flight.hidden, in_flight.step, plan.batches, of_mtp)
        now = self.runner.now()
        accepted: Batches = [list(batch) for batch in plan.batches]
        for replica, batch in enumerate(accepted):
            for row, work in enumerate(batch):
                if isinstance(work.sequence, Generation):
                    work.sequence.awaited -= is_awaited
                    predictions = plan.predictions(results, replica, row)
                    batch[row] = _advance(work.sequence, work, predictions, now)
        if self.limits.drafts:
            self._draft(in_flight.hidden, in_flight.step, accepted)

    def _score(self, hidden: Array, step: Step, batches: Batches, of_mtp: bool) -> None:
        """Computes every token's logits for the scoring sequences of a pass."""
        logits = self.runner.logits(hidden, step, batches, of_mtp)
        starts = np.reshape(step.rows.starts, (len(batches), -1))
        for replica, batch in enumerate(batches):
            for work, start in zip(batch, starts[replica], strict=False):
                if isinstance(work.sequence, Scoring) and work.sequence.of_mtp == of_mtp:
                    work.sequence.keep(work.start, logits[replica, start : start + work.length])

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
        end = work.start + work.length  # `computed` also counts a prompt's later pieces
        is_next = end >= sequence.prefill_length and end == length - 1
        if not (isinstance(sequence, Generation) and is_next and work.length):
            return 0
        return max(0, min(self.limits.drafts, sequence.max_length - length - 1))


def _advance(sequence: Generation, work: Work, predictions: list[Prediction], now: float) -> Work:
    """Gives a sequence its predictions. Returns `work` without the tokens that were not kept."""
    kept = sequence.advance(work.start, work.length, predictions, now)
    # Rejected drafts are not computed, and nor is a stop id that a later pass was to be fed.
    most = work.start + kept if kept < work.length else len(sequence.token_ids)
    sequence.computed = min(sequence.computed, most)
    return work if kept == work.length else replace(work, length=kept)
