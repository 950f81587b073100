"""Decides what each step holds. It counts tokens, slots and pages, and touches no tensor."""

from collections import deque
from dataclasses import dataclass

from ling_jax.engine.sequence import Sequence


@dataclass(frozen=True)
class Work:
    """A sequence's share of one step."""

    sequence: Sequence
    start: int
    length: int


class Scheduler:
    """First come, first served. A sequence starts once all the pages that it may need are free."""

    def __init__(self, slots: int, pages: int, page_size: int, chunk: int) -> None:
        self._page_size, self._chunk = page_size, chunk
        self.free_slots, self.free_pages = list(range(slots)), list(range(pages))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    @property
    def load(self) -> int:
        """The sequences that are still wanted."""
        return sum(not s.finish_reason for s in (*self.running, *self.waiting))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def schedule(self) -> list[Work]:
        """A token of each sequence that is decoding, and prompts up to `chunk` tokens in all."""
        self._release_finished()
        self._admit()
        decoding = [s for s in self.running if s.computed >= s.prompt_length]
        step = [Work(sequence, sequence.computed, 1) for sequence in decoding]
        room = self._chunk - len(step)
        for sequence in self.running:
            length = min(sequence.prompt_length - sequence.computed, room)
            if length > 0:
                step.append(Work(sequence, sequence.computed, length))
                room -= length
        return step

    def _release_finished(self) -> None:
        for sequence in [s for s in self.running if s.finish_reason]:
            self.running.remove(sequence)
            self.free_slots.append(sequence.slot)
            self.free_pages += sequence.pages

    def _admit(self) -> None:
        while self.waiting:
            sequence = self.waiting[0]
            if not sequence.finish_reason:
                pages = -(-sequence.max_length // self._page_size)
                if not self.free_slots or pages > len(self.free_pages):
                    return
                sequence.slot = self.free_slots.pop()
                sequence.pages = [self.free_pages.pop() for _ in range(pages)]
                self.running.append(sequence)
            self.waiting.popleft()
