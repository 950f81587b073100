"""Serves traffic with the engine's own schedulers, on a simulated clock and with no tensors."""

import math
from collections import deque
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Protocol

import numpy as np

from ling_jax.engine.limits import Limits
from ling_jax.engine.scheduler import MAX_PREFILL_ROWS, Plan, Scheduler, choose_replica
from ling_jax.engine.sequence import Sequence
from ling_jax.modules.cache import CacheSize
from ling_jax.planner.step_times import StepTime
from ling_jax.planner.traffic import Request, Traffic


class Clock(Protocol):
    """Says how long a step takes, as `StepTimes` does."""

    def step(self, plans: list[Plan], growth: float = 0) -> StepTime: ...


@dataclass(slots=True)
class Outcome:
    """What became of one request. Times are in seconds.

    Attributes:
        client: Who sent it, in a closed loop.
        is_counted: False for those that only warm a closed loop up, or keep it loaded at its end.
    """

    request: Request
    arrival: float
    client: int = 0
    is_counted: bool = True
    first_token: float = math.nan
    end: float = math.nan
    cached_tokens: int = 0
    preemptions: int = 0


@dataclass(frozen=True)
class Run:
    """The counted requests in order of their ends, and the share of steps' time lost to bubbles."""

    outcomes: list[Outcome]
    bubble_share: float


@dataclass(eq=False, kw_only=True)
class _Served(Sequence):
    outcome: Outcome
    filler: int  # every token that is its own, and so in no other request's prefix

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.token_ids)


def simulate(
    traffic: Traffic, clock: Clock, size: CacheSize, limits: Limits, acceptance: float = 0.0
) -> Run:
    """Serves all the traffic. `acceptance` is the chance that a draft is accepted."""
    return _Simulation(traffic, clock, size, limits, acceptance).run()


class _Simulation:
    """Requests wait here until a scheduler is nearly ready for them, so a long queue is cheap."""

    def __init__(
        self, traffic: Traffic, clock: Clock, size: CacheSize, limits: Limits, acceptance: float
    ) -> None:
        self._traffic = traffic
        self._clock = clock
        self._page_size = size.page_size
        self._schedulers = [Scheduler(size, limits) for _ in range(limits.replicas)]
        self._stride = 1 + limits.drafts
        reaches = acceptance ** np.arange(self._stride)
        self._token_chances = reaches - np.append(reaches[1:], 0)
        self._random = np.random.default_rng(0)
        self._fillers = count(-1, -1)
        self._now = 0.0
        self._in_hand = 0
        self._done: list[Outcome] = []
        self._rounds = [0] * (traffic.clients or 0)
        self._queue = deque(self._first_arrivals())

    def run(self) -> Run:
        stepping = 0.0
        busy = 0.0
        while len(self._done) < len(self._traffic.requests):
            if not self._in_hand:
                self._now = max(self._now, self._queue[0].arrival)
            self._hand_over()
            plans = [scheduler.schedule() for scheduler in self._schedulers]
            steps = self._equal_steps(plans)
            gained = [self._draw_tokens(len(plan.decode), steps) for plan in plans]
            growth = (steps - 1) / 2 * self._mean_tokens
            time = self._clock.step(plans, growth)
            self._now += steps * time.seconds
            stepping += steps * time.seconds
            busy += steps * time.seconds * time.busy_share
            for plan, tokens in zip(plans, gained, strict=True):
                self._advance(plan, tokens)
        return Run(self._done, 1 - busy / stepping if stepping else 0.0)

    @property
    def _mean_tokens(self) -> float:
        return float(self._token_chances @ np.arange(1, self._stride + 1))

    def _first_arrivals(self) -> list[Outcome]:
        if self._traffic.clients:
            return [self._next_from(client) for client in range(self._traffic.clients)]
        return [Outcome(request, request.arrival_s) for request in self._traffic.requests]

    def _next_from(self, client: int) -> Outcome:
        """Clients take the requests in turn, after one round in which they all start at once."""
        requests = self._traffic.requests
        number = (self._rounds[client] - 1) * len(self._rounds) + client
        self._rounds[client] += 1
        request = requests[number % len(requests)]
        if is_counted := 0 <= number < len(requests):
            return Outcome(request, self._now, client, is_counted)
        # Its own text must not be in the cache before, or after, the counted request has it.
        common = takewhile(lambda block: block in self._traffic.common_blocks, request.blocks)
        return Outcome(replace(request, blocks=tuple(common)), self._now, client, is_counted)

    def _hand_over(self) -> None:
        while self._queue and self._queue[0].arrival <= self._now:
            if all(len(x.waiting) >= MAX_PREFILL_ROWS for x in self._schedulers):
                return
            sequence = self._sequence(self._queue.popleft())
            choose_replica(self._schedulers, sequence).add(sequence)
            self._in_hand += 1

    def _sequence(self, outcome: Outcome) -> _Served:
        request = outcome.request
        filler = next(self._fillers)
        token_ids: list[int] = []
        for block, tokens in (*request.blocks, (filler, request.prompt)):
            token_ids += [block] * min(tokens, request.prompt - len(token_ids))
        whole = request.prompt + request.output
        return _Served(token_ids, request.prompt, whole, outcome=outcome, filler=filler)

    def _equal_steps(self, plans: list[Plan]) -> int:
        """Counts the steps that the schedulers are sure to plan just as they have this one.

        That holds for decode alone, until a reply may end, pages may run out or a request arrives.
        """
        if any(plan.prefill for plan in plans):
            return 1
        tokens = min(self._free_tokens(x) for x in self._schedulers if x.running)
        steps = math.ceil(tokens / self._stride)
        has_room = any(len(x.running) < x.most_running and not x.waiting for x in self._schedulers)
        if steps > 1 and has_room and self._queue:
            wait = self._queue[0].arrival - self._now
            for growth in (0, steps * self._mean_tokens / 2):  # steps lengthen as sequences do
                seconds = self._clock.step(plans, growth).seconds
                if wait < steps * seconds:
                    steps = math.ceil(wait / seconds)
        return max(1, steps)

    def _free_tokens(self, scheduler: Scheduler) -> int:
        """Returns how far every running sequence can go, before one ends or finds no page."""
        running: list[_Served] = scheduler.running  # type: ignore[assignment]
        unheld = scheduler.pages.size - sum(len(sequence.pages) for sequence in running)
        spare = max(unheld, len(scheduler.pages.free)) // len(running)
        tokens = min(sequence.remaining for sequence in running)
        for sequence in running:
            room = (len(sequence.pages) + spare) * self._page_size
            if room < sequence.max_length:
                tokens = min(tokens, room - len(sequence.token_ids) - 2 * (self._stride - 1) + 1)
        return tokens

    def _draw_tokens(self, rows: int, steps: int) -> list[int]:
        """Returns the tokens that each row gains in some steps, with its accepted drafts."""
        if self._stride == 1:
            return [steps] * rows
        draws = self._random.multinomial(steps, self._token_chances, rows)
        return (draws @ np.arange(1, self._stride + 1)).tolist()

    def _advance(self, plan: Plan, gained: list[int]) -> None:
        for work, tokens in zip(plan.decode, gained, strict=True):
            self._emit(work.sequence, tokens)
            work.sequence.computed = len(work.sequence.token_ids) - 1
        for work in plan.prefill:
            work.sequence.computed += work.length
            if work.sequence.computed == len(work.sequence.token_ids):
                self._emit(work.sequence, 1)

    def _emit(self, sequence: Sequence, tokens: int) -> None:
        assert isinstance(sequence, _Served)
        outcome = sequence.outcome
        if math.isnan(outcome.first_token):
            outcome.first_token = self._now
        sequence.token_ids += [sequence.filler] * min(tokens, sequence.remaining)
        if sequence.remaining:
            return
        sequence.finish_reason = "length"
        outcome.end = self._now
        outcome.cached_tokens = sequence.cached_tokens
        outcome.preemptions = sequence.preemptions
        self._in_hand -= 1
        if outcome.is_counted:
            self._done.append(outcome)
        if self._traffic.clients:
            self._queue.append(self._next_from(outcome.client))
