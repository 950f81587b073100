"""Keeps computed prefixes, so that later sequences can resume from them.

A paged cache can be cut at any token, but a recurrent state cannot. So a prefix is reusable only
where its state was saved, and an entry holds both that state and the pages before it.

The draft layer's last cache entry saw the token after the prefix, which may differ in a later
sequence. That can cost a rejected draft, but it cannot change a reply.
"""

from array import array
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from ling_jax.engine.limits import Eviction
from ling_jax.engine.pool import Pool
from ling_jax.engine.reuse import Kind, Record, ReuseHistory

# A prompt's states are saved at multiples of this, and no shorter prefix is kept.
SAVE_ALIGNMENT = 64
FIRST_SAVE = 128
MIN_SPACING = 512
MAX_SPACED_SAVES = 16


@dataclass(frozen=True)
class Snapshot:
    """The slot and the pages that hold a prefix of `length` tokens."""

    length: int
    slot: int  # holds the recurrent states after `length` tokens
    pages: tuple[int, ...]  # the last may be partly filled, and its writer may go on with it


@dataclass(eq=False)
class _Usage:
    """What eviction knows of an entry. `parent` is the longest other entry that begins it."""

    record: Record
    last_used: int  # on a clock that counts prompts
    parent: bytes | None


class PrefixCache:
    """A small cache, whose keys are a sequence's `prefix_ids`.

    Those are the tokens themselves, so texts cannot collide. An image is known by its digest.
    """

    def __init__(self, slots: Pool, pages: Pool, eviction: Eviction = "importance") -> None:
        self._slots = slots
        self._pages = pages
        self._eviction = eviction
        self._history = ReuseHistory()
        self._clock = 0
        self._usage: dict[bytes, _Usage] = {}
        self.entries: dict[bytes, Snapshot] = {}  # the least recently used first

    def __contains__(self, token_ids: list[int]) -> bool:
        return _key(token_ids) in self.entries

    def add(self, token_ids: list[int], snapshot: Snapshot, kind: Kind) -> None:
        """Stores a prefix, and takes a reference to its slot and its pages."""
        self._slots.share([snapshot.slot])
        self._pages.share(snapshot.pages)
        key = _key(token_ids)
        parent = self._longest_key(key)
        for other, usage in self._usage.items():
            if usage.parent == parent and other.startswith(key):
                usage.parent = key
        self._usage[key] = _Usage(self._history.note_save(key, kind), self._clock, parent)
        self.entries[key] = snapshot

    def longest(self, token_ids: list[int]) -> Snapshot | None:
        """Returns the longest cached prefix that leaves a token to compute the next logits from."""
        key = self._longest_key(_key(token_ids[:-1])) if self.entries else None
        return self.entries[key] if key else None

    def note_prompt(self, token_ids: list[int]) -> None:
        """Learns from a new prompt which prefix was wanted, even if that is no longer here."""
        self._clock += 1
        self._history.note_prompt(_key(token_ids[:-1]))

    def touch(self, token_ids: list[int]) -> None:
        """Marks an entry as the most recently used."""
        key = _key(token_ids)
        self.entries[key] = self.entries.pop(key)
        self._usage[key].last_used = self._clock

    def evict(self, scarce: Pool) -> bool:
        """Drops an entry for the sake of slots or of pages, and returns whether there was one."""
        if not self.entries:
            return False
        key = next(iter(self.entries)) if self._eviction == "lru" else self._least_important(scarce)
        snapshot = self.entries.pop(key)
        self._slots.release([snapshot.slot])
        self._pages.release(snapshot.pages)
        parent = self._usage.pop(key).parent
        for usage in self._usage.values():
            if usage.parent == key:
                usage.parent = parent
        return True

    def save_points(self, prompt: list[int], chunk: int) -> list[int]:
        """Returns the positions at which to save a prompt's state, for prompts that branch off it.

        One is near its end, one is where it leaves a cached prompt, and the rest are at doubling
        and then even distances. Each costs a slot and ends a chunk, so they are kept few.
        """
        last = len(prompt) - 1
        branch = min(self._common_length(prompt), last)
        points = {_aligned(last), _aligned(branch)}
        spacing = max(MIN_SPACING, _aligned(chunk))
        spacing *= 1 + last // (spacing * MAX_SPACED_SAVES)
        point = FIRST_SAVE
        while point <= last:
            points.add(point)
            point += min(point, spacing)
        return sorted(points - {0})

    def _longest_key(self, key: bytes) -> bytes | None:
        return max(filter(key.startswith, self.entries), key=len, default=None)

    def _least_important(self, scarce: Pool) -> bytes:
        """Returns the entry that is expected to save the fewest tokens, for what it holds.

        An entry saves the tokens past its parent, as often as its chance of reuse over its age.
        One that other entries continue may hold no page alone, and then evicting it is no help.
        """
        parents = {usage.parent for usage in self._usage.values()}
        importance = {}
        for key, snapshot in self.entries.items():
            usage = self._usage[key]
            saved = snapshot.length - (self.entries[usage.parent].length if usage.parent else 0)
            rate = self._history.chance(usage.record) / (1 + self._clock - usage.last_used)
            size = 1
            if scarce is self._pages:
                own_pages = list(takewhile(self._pages.has_one_holder, reversed(snapshot.pages)))
                size = max(len(own_pages), key not in parents)
            if size:
                importance[key] = rate * saved / size
        return min(importance, key=importance.__getitem__)

    def _common_length(self, token_ids: list[int]) -> int:
        """Returns the most leading tokens that `token_ids` shares with any entry."""
        ids = np.array(token_ids)
        opening = _key(token_ids[:SAVE_ALIGNMENT])
        longest = 0
        for key in self.entries:
            if key.startswith(opening):
                known = np.frombuffer(key, np.int64)[: len(ids)]
                differs = np.append(known != ids[: len(known)], True)
                longest = max(longest, int(differs.argmax()))
        return longest


def _aligned(position: int) -> int:
    return position - position % SAVE_ALIGNMENT


def _key(token_ids: list[int]) -> bytes:
    return array("q", token_ids).tobytes()
