"""Decides what each step holds. It counts tokens, slots and pages, and touches no tensor."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ling_jax.engine.limits import Limits
from ling_jax.engine.pool import Pool
from ling_jax.engine.prefix_cache import SAVE_ALIGNMENT, PrefixCache, Snapshot
from ling_jax.engine.reuse import Kind, Place
from ling_jax.engine.sequence import Sequence
from ling_jax.modules.cache import CacheSize

MAX_PREFILL_ROWS = 8  # so that prefill takes few shapes
CHECKS_PER_STEP = 16  # of waiting sequences for cancellation, on average


@dataclass(frozen=True)
class Work:
    """The tokens that one sequence feeds to one pass of the model. `length` includes its drafts."""

    sequence: Sequence
    start: int
    length: int


Batches = list[list[Work]]  # one for each data-parallel replica


class Copy(NamedTuple):
    """A copy of one state slot and one cache page, made before a step. By default it is a no-op."""

    from_slot: int = 0
    to_slot: int = 0
    from_page: int = 0
    to_page: int = 0


@dataclass(frozen=True)
class Plan:
    """The work of one step. Its copies run first and in order, so one may read a freed slot."""

    copies: list[Copy] = field(default_factory=list)
    decode: list[Work] = field(default_factory=list)
    prefill: list[Work] = field(default_factory=list)


class Scheduler:
    """Schedules one replica's sequences in order of arrival, with chunked prefill.

    When pages run out, cached prefixes are evicted, and then the youngest sequence is preempted.
    The oldest is never preempted and there are always enough pages for it, so every sequence ends.
    """

    def __init__(self, size: CacheSize, limits: Limits) -> None:
        self._page_size = size.page_size
        self._limits = limits
        self.most_running = min(limits.sequences, size.slots)
        self.slots = Pool(size.slots)
        self.pages = Pool(size.pages)
        self.prefixes = PrefixCache(self.slots, self.pages, self._limits.prefix_eviction)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self._checks_due = 0

    @property
    def load(self) -> int:
        """The number of unfinished sequences, with any cancelled ones that are still queued."""
        return sum(not sequence.finish_reason for sequence in self.running) + len(self.waiting)

    @property
    def pages_in_use(self) -> set[int]:
        """The pages that running sequences hold. All others are free, or can be evicted."""
        return set().union(*(sequence.pages for sequence in self.running))

    def add(self, sequence: Sequence) -> None:
        """Puts a sequence at the back of the queue."""
        self.waiting.append(sequence)

    def schedule(self) -> Plan:
        """Plans a token for every sequence that is decoding, and one chunk of the other prompts."""
        plan = Plan()
        self._drop_finished()
        for sequence in self.running:
            self._save_if_due(sequence, plan)
        for sequence in self.running:  # preemption shortens it from the far end
            self._grow(sequence)
        self._fill_chunk(plan)
        for sequence in self.running:
            awaits_last_token = sequence.awaited and sequence.length == sequence.max_length
            if sequence.is_decoding and not awaits_last_token:
                plan.decode.append(Work(sequence, sequence.computed, 1 + len(sequence.drafts)))
        return plan

    def restart(self) -> None:
        """Requeues every running sequence, after the contents of the caches have been lost."""
        while self.running:
            self._preempt()
        self.slots = Pool(self.slots.size)
        self.pages = Pool(self.pages.size)
        self.prefixes = PrefixCache(self.slots, self.pages, self._limits.prefix_eviction)

    def _drop_finished(self) -> None:
        finished = [sequence for sequence in self.running if sequence.finish_reason]
        for sequence in finished:
            self._release(sequence)
        self._checks_due += CHECKS_PER_STEP
        if self._checks_due >= len(self.waiting):  # so a long queue is swept only now and then
            self._checks_due = 0
            self.waiting = deque(other for other in self.waiting if not other.finish_reason)

    def _fill_chunk(self, plan: Plan) -> None:
        """Fills the prefill chunk, first from prompts that have begun and then from the queue."""
        token_budget = self._limits.prefill_chunk
        begun = deque(sequence for sequence in self.running if not sequence.is_decoding)
        while token_budget and len(plan.prefill) < MAX_PREFILL_ROWS:
            sequence = begun.popleft() if begun else self._admit(plan)
            if sequence is None:
                return
            start = sequence.computed
            end = min([sequence.prefill_length, start + token_budget, *sequence.save_points])
            if end > start:
                plan.prefill.append(Work(sequence, start, end - start))
                token_budget -= end - start

    def _admit(self, plan: Plan) -> Sequence | None:
        """Starts the first waiting sequence from its longest cached prefix, if all of it fits."""
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self.most_running:
            return None
        sequence = self.waiting[0]
        if self.running and (sequence.is_suspect or self.running[0].is_suspect):
            return None  # a suspect runs alone, so that a second failure is its own
        is_cacheable = self._uses_prefix_cache(sequence)
        found = self.prefixes.longest(sequence.prefix_ids) if is_cacheable else None
        start = found.length if found else 0
        shared = list(found.pages[: start // self._page_size]) if found else []
        wanted = self._pages_wanted(sequence) - len(shared)
        if len(self.pages_in_use.union(shared)) + wanted > self.pages.size:
            return None
        if is_cacheable and any(_will_save_more(other, sequence, start) for other in self.running):
            return None

        self.running.append(self.waiting.popleft())
        if found:
            self.prefixes.touch(sequence.prefix_ids[:start])
        if is_cacheable and not sequence.preemptions:
            self.prefixes.note_prompt(sequence.prefix_ids)
            points = self.prefixes.save_points(sequence.prefix_ids, self._limits.prefill_chunk)
            sequence.cached_tokens = start
            sequence.save_points = [point for point in points if point > start]
        self.pages.share(shared)
        self._make_room(self.slots)
        sequence.slot = self.slots.take()
        sequence.pages = shared
        sequence.computed = start
        self._grow(sequence)
        if found:  # a page that is partly filled cannot be shared, since both would write to it
            page, filled = divmod(start, self._page_size)
            pages = (found.pages[page], sequence.pages[page]) if filled else ()
            plan.copies.append(Copy(found.slot, sequence.slot, *pages))
        return sequence

    def _grow(self, sequence: Sequence) -> None:
        """Allocates the pages that a sequence needs for this step, preempting if it must."""
        while len(sequence.pages) < self._pages_wanted(sequence):
            if self._make_room(self.pages):
                sequence.pages.append(self.pages.take())
            elif self._preempt() is sequence:
                return

    def _pages_wanted(self, sequence: Sequence) -> int:
        """Counts a sequence's pages, with room for the drafts that a step verifies and proposes."""
        tokens = sequence.length + 2 * self._limits.drafts
        return math.ceil(min(tokens, sequence.max_length) / self._page_size)

    def _make_room(self, pool: Pool) -> bool:
        """Evicts cached prefixes until the pool has a free entry. Returns whether it has one."""
        while not pool.free and self.prefixes.evict(pool):
            pass
        return bool(pool.free)

    def _preempt(self) -> Sequence:
        """Moves the youngest running sequence to the head of the queue, and returns it."""
        sequence = self.running[-1]
        self._release(sequence)
        known = min(sequence.computed, len(sequence.token_ids))  # a failed pass may have fed more
        sequence.prefill_length = max(sequence.prefill_length, known)
        sequence.computed = 0
        sequence.drafts = []
        sequence.save_points = []
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)
        return sequence

    def _release(self, sequence: Sequence) -> None:
        """Frees a sequence's cache. The prefix cache may keep it for a conversation's next turn."""
        if self._is_worth_saving(sequence):
            self._save(sequence, sequence.slot, "reply")
        self.running.remove(sequence)
        self.slots.release([sequence.slot])
        self.pages.release(sequence.pages)
        sequence.slot = -1
        sequence.pages = []

    def _save_if_due(self, sequence: Sequence, plan: Plan) -> None:
        """Copies a sequence's state into the prefix cache, if it has reached a save point."""
        if sequence.save_points[:1] == [sequence.computed]:
            del sequence.save_points[0]
            if self._is_worth_saving(sequence) and self._make_room(self.slots):
                slot = self.slots.take()
                plan.copies.append(Copy(sequence.slot, slot))
                self._save(sequence, slot, "inside" if sequence.save_points else "prompt")
                self.slots.release([slot])

    def _save(self, sequence: Sequence, slot: int, place: Place) -> None:
        length = sequence.computed
        pages = tuple(sequence.pages[: math.ceil(length / self._page_size)])
        kind = Kind.of(place, sequence.prefill_length - sequence.cached_tokens)
        self.prefixes.add(sequence.prefix_ids[:length], Snapshot(length, slot, pages), kind)

    def _is_worth_saving(self, sequence: Sequence) -> bool:
        return (
            self._uses_prefix_cache(sequence)
            and sequence.finish_reason != "error"  # its state may hold a NaN
            and sequence.computed >= SAVE_ALIGNMENT
            and sequence.prefix_ids[: sequence.computed] not in self.prefixes
        )

    def _uses_prefix_cache(self, sequence: Sequence) -> bool:
        return self._limits.prefix_caching and sequence.uses_prefix_cache


def choose_replica(schedulers: list[Scheduler], sequence: Sequence) -> Scheduler:
    """Picks a replica that has room and most of the prompt cached, or else the least busy."""

    def cost(scheduler: Scheduler) -> tuple[bool, int]:
        found = scheduler.prefixes.longest(sequence.prefix_ids)
        load = scheduler.load
        has_most = found is not None and 2 * found.length > len(sequence.token_ids)
        return not (has_most and load < scheduler.most_running), load

    return min(schedulers, key=cost) if len(schedulers) > 1 else schedulers[0]


def _will_save_more(running: Sequence, waiting: Sequence, cached: int) -> bool:
    """Returns whether `running` is about to cache a longer prefix that `waiting` could reuse."""
    useful = (point for point in running.save_points if cached < point < len(waiting.token_ids))
    point = next(useful, None)
    return point is not None and running.prefix_ids[:point] == waiting.prefix_ids[:point]
