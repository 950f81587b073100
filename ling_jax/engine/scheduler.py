"""Decides what each step holds. It counts tokens, slots and pages, and touches no tensor."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ling_jax.engine.limits import Limits
from ling_jax.engine.pool import Pool
from ling_jax.engine.prefix_cache import GRID, PrefixCache, Snapshot
from ling_jax.engine.sequence import Sequence
from ling_jax.modules.step import CacheSize

MAX_PREFILL_ROWS = 8  # so that prefill takes few shapes


@dataclass(frozen=True)
class Work:
    """A sequence's share of one pass through the model. `length` counts its drafts."""

    sequence: Sequence
    start: int
    length: int


class Copy(NamedTuple):
    """Of a slot and a page. The defaults copy nothing."""

    from_slot: int = 0
    to_slot: int = 0
    from_page: int = 0
    to_page: int = 0


@dataclass(frozen=True)
class Plan:
    """One step. Its copies come first and in order, so one may read what has just been freed."""

    copies: list[Copy] = field(default_factory=list)
    decode: list[Work] = field(default_factory=list)
    prefill: list[Work] = field(default_factory=list)


class Scheduler:
    """First come, first served. When pages run out, cached prefixes go, and then the youngest.

    The oldest sequence is never preempted, and the pages suffice for it, so all end in time.
    """

    def __init__(self, size: CacheSize, limits: Limits) -> None:
        self._page_size, self._limits = size.page_size, limits
        self.most_running = min(limits.sequences, size.slots)
        self.slots, self.pages = Pool(size.slots), Pool(size.pages)
        self.prefixes = PrefixCache(self.slots, self.pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first

    @property
    def load(self) -> int:
        """The sequences that are still wanted."""
        return sum(not s.finish_reason for s in (*self.running, *self.waiting))

    @property
    def pages_in_use(self) -> set[int]:
        """All others are free, or can be freed by evicting."""
        return set().union(*(sequence.pages for sequence in self.running))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def schedule(self) -> Plan:
        """A token of every sequence that is decoding, and one chunk of the others' prompts."""
        plan = Plan()
        for sequence in [s for s in self.running if s.finish_reason]:
            self._release(sequence)
        if any(s.finish_reason for s in self.waiting):
            self.waiting = deque(s for s in self.waiting if not s.finish_reason)
        for sequence in self.running:
            self._save_if_due(sequence, plan)
        for sequence in self.running:  # preemption shortens it from the far end
            self._grow(sequence)
        self._fill_chunk(plan)
        plan.decode.extend(
            Work(s, s.computed, 1 + len(s.drafts)) for s in self.running if s.is_decoding
        )
        return plan

    def restart(self) -> None:
        """The caches' contents are lost. Whatever is still wanted will be fed again."""
        while self.running:
            self._preempt()
        self.slots, self.pages = Pool(self.slots.size), Pool(self.pages.size)
        self.prefixes = PrefixCache(self.slots, self.pages)

    def _fill_chunk(self, plan: Plan) -> None:
        room = self._limits.prefill_chunk
        begun = deque(s for s in self.running if not s.is_decoding)
        while room and len(plan.prefill) < MAX_PREFILL_ROWS:
            sequence = begun.popleft() if begun else self._admit(plan)
            if sequence is None:
                return
            end = min([sequence.prefill_length, sequence.computed + room, *sequence.save_points])
            if end > sequence.computed:
                plan.prefill.append(Work(sequence, sequence.computed, end - sequence.computed))
                room -= end - sequence.computed

    def _admit(self, plan: Plan) -> Sequence | None:
        """Starts the next that waits, from its longest cached prefix, if all its tokens fit."""
        if not self.waiting or len(self.running) == self.most_running:
            return None
        sequence = self.waiting[0]
        if self.running and (sequence.is_suspect or self.running[0].is_suspect):
            return None  # a suspect runs alone, so that a second failure is its own
        caches = self._caches(sequence)
        found = self.prefixes.longest(sequence.token_ids) if caches else None
        start = found.length if found else 0
        shared = list(found.pages[: start // self._page_size]) if found else []
        wanted = self._pages_wanted(sequence) - len(shared)
        if len(self.pages_in_use.union(shared)) + wanted > self.pages.size:
            return None
        if caches and any(_will_save_more(other, sequence, start) for other in self.running):
            return None

        self.running.append(self.waiting.popleft())
        if found:
            self.prefixes.touch(sequence.token_ids[:start])
        if caches and not sequence.preemptions:
            points = self.prefixes.save_points(sequence.token_ids, self._limits.prefill_chunk)
            sequence.cached_tokens, sequence.save_points = start, [x for x in points if x > start]
        self.pages.share(shared)
        self._make_room(self.slots)
        sequence.slot, sequence.pages, sequence.computed = self.slots.take(), shared, start
        self._grow(sequence)
        if found:  # a page that is partly filled cannot be shared, since both would write to it
            page, filled = divmod(start, self._page_size)
            pages = (found.pages[page], sequence.pages[page]) if filled else ()
            plan.copies.append(Copy(found.slot, sequence.slot, *pages))
        return sequence

    def _grow(self, sequence: Sequence) -> None:
        while len(sequence.pages) < self._pages_wanted(sequence):
            if self._make_room(self.pages):
                sequence.pages.append(self.pages.take())
            elif self._preempt() is sequence:
                return

    def _pages_wanted(self, sequence: Sequence) -> int:
        """A step writes the latents of the drafts that it checks, and of those that it makes."""
        tokens = len(sequence.token_ids) + 2 * self._limits.drafts
        return -(-min(tokens, sequence.max_length) // self._page_size)

    def _make_room(self, pool: Pool) -> bool:
        while not pool.free and self.prefixes.evict():
            pass
        return bool(pool.free)

    def _preempt(self) -> Sequence:
        sequence = self.running[-1]
        self._release(sequence)
        sequence.prefill_length = max(sequence.prefill_length, sequence.computed)
        sequence.computed, sequence.drafts, sequence.save_points = 0, [], []
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)
        return sequence

    def _release(self, sequence: Sequence) -> None:
        """Its slot passes to the prefix cache as it is, for the conversation's next turn."""
        if self._is_worth_saving(sequence):
            self._save(sequence, sequence.slot)
        self.running.remove(sequence)
        self.slots.release([sequence.slot])
        self.pages.release(sequence.pages)
        sequence.slot, sequence.pages = -1, []

    def _save_if_due(self, sequence: Sequence, plan: Plan) -> None:
        if sequence.save_points[:1] == [sequence.computed]:
            del sequence.save_points[0]
            if self._is_worth_saving(sequence) and self._make_room(self.slots):
                slot = self.slots.take()
                plan.copies.append(Copy(sequence.slot, slot))
                self._save(sequence, slot)
                self.slots.release([slot])

    def _save(self, sequence: Sequence, slot: int) -> None:
        length = sequence.computed
        pages = tuple(sequence.pages[: -(-length // self._page_size)])
        self.prefixes.add(sequence.token_ids[:length], Snapshot(length, slot, pages))

    def _is_worth_saving(self, sequence: Sequence) -> bool:
        return (
            self._caches(sequence)
            and sequence.finish_reason != "error"  # its state may hold a NaN
            and sequence.computed >= GRID
            and sequence.token_ids[: sequence.computed] not in self.prefixes
        )

    def _caches(self, sequence: Sequence) -> bool:
        return self._limits.prefix_caching and sequence.uses_prefix_cache


def _will_save_more(running: Sequence, waiting: Sequence, cached: int) -> bool:
    """Whether `waiting` had better wait for a prefix, than compute the same one beside it."""
    point = next((x for x in running.save_points if cached < x < len(waiting.token_ids)), None)
    return point is not None and running.token_ids[:point] == waiting.token_ids[:point]
