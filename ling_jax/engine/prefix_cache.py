"""Keeps computed prefixes, so that later sequences can resume from them.

A paged cache can be cut at any token, but a recurrent state cannot. So a prefix is reusable only
where its state was saved, and an entry holds both that state and the pages before it.

The draft layer's last cache entry saw the token after the prefix, which may differ in a later
sequence. That can cost a rejected draft, but it cannot change a reply.
"""

from array import array
from dataclasses import dataclass

import numpy as np

from ling_jax.engine.pool import Pool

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


class PrefixCache:
    """A small least-recently-used cache, whose keys are a sequence's `prefix_ids`.

    Those are the tokens themselves, so texts cannot collide. An image is known by its digest.
    """

    def __init__(self, slots: Pool, pages: Pool) -> None:
        self._slots = slots
        self._pages = pages
        self.entries: dict[bytes, Snapshot] = {}  # the least recently used first

    def __contains__(self, token_ids: list[int]) -> bool:
        return _key(token_ids) in self.entries

    def add(self, token_ids: list[int], snapshot: Snapshot) -> None:
        """Stores a prefix, and takes a reference to its slot and its pages."""
        self._slots.share([snapshot.slot])
        self._pages.share(snapshot.pages)
        self.entries[_key(token_ids)] = snapshot

    def longest(self, token_ids: list[int]) -> Snapshot | None:
        """Returns the longest cached prefix that leaves a token to compute the next logits from."""
        key = _key(token_ids[:-1]) if self.entries else b""
        prefixes = filter(key.startswith, self.entries)
        return self.entries.get(max(prefixes, key=len, default=b""))

    def touch(self, token_ids: list[int]) -> None:
        """Marks an entry as the most recently used."""
        key = _key(token_ids)
        self.entries[key] = self.entries.pop(key)

    def evict(self) -> bool:
        """Drops the least recently used entry, and returns whether there was one."""
        if not self.entries:
            return False
        snapshot = self.entries.pop(next(iter(self.entries)))
        self._slots.release([snapshot.slot])
        self._pages.release(snapshot.pages)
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
