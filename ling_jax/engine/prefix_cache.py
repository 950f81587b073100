"""Prefixes that have been computed, from which other sequences can go on.

Latents can be cut at any token, but a recurrent state cannot. So a prefix is reusable only where
its state was saved, and an entry holds that state and the latents before it, or neither.

The MTP layer's last latent saw the token after the prefix, which may have been another. That can
cost a draft, but it cannot change a reply.
"""

from array import array
from dataclasses import dataclass

import numpy as np

from ling_jax.engine.pool import Pool

GRID = 64  # a prompt's states are saved at multiples of this, and no shorter prefix is kept
FIRST_SAVE, MIN_SPACING, MAX_SPACED_SAVES = 128, 512, 16


@dataclass(frozen=True)
class Snapshot:
    length: int
    slot: int  # KDA's states and convolution histories after `length` tokens
    pages: tuple[int, ...]  # the last may be partly filled, and its writer may go on with it


class PrefixCache:
    """Keyed by the tokens themselves, so two prefixes cannot collide. Entries are few."""

    def __init__(self, slots: Pool, pages: Pool) -> None:
        self._slots, self._pages = slots, pages
        self.entries: dict[bytes, Snapshot] = {}  # the least recently used first

    def __contains__(self, token_ids: list[int]) -> bool:
        return _key(token_ids) in self.entries

    def add(self, token_ids: list[int], snapshot: Snapshot) -> None:
        self._slots.share([snapshot.slot])
        self._pages.share(snapshot.pages)
        self.entries[_key(token_ids)] = snapshot

    def longest(self, token_ids: list[int]) -> Snapshot | None:
        """It leaves a token over, since no logits are saved."""
        key = _key(token_ids[:-1]) if self.entries else b""
        return self.entries.get(max(filter(key.startswith, self.entries), key=len, default=b""))

    def touch(self, token_ids: list[int]) -> None:
        key = _key(token_ids)
        self.entries[key] = self.entries.pop(key)

    def evict(self) -> bool:
        """Drops the least recently used entry, if there is any."""
        if not self.entries:
            return False
        snapshot = self.entries.pop(next(iter(self.entries)))
        self._slots.release([snapshot.slot])
        self._pages.release(snapshot.pages)
        return True

    def save_points(self, prompt: list[int], chunk: int) -> list[int]:
        """Where a later prompt may part from this one. Each costs a slot, and ends a chunk.

        They are near its end, where it parts from a known one, and at doubling and then even
        distances: few enough that a long prompt does not push out everything else.
        """
        last = len(prompt) - 1
        points = {last // GRID * GRID, min(self._common_length(prompt), last) // GRID * GRID}
        spacing = max(MIN_SPACING, chunk // GRID * GRID)
        spacing *= 1 + last // (spacing * MAX_SPACED_SAVES)
        point = FIRST_SAVE
        while point <= last:
            points.add(point)
            point += min(point, spacing)
        return sorted(points - {0})

    def _common_length(self, token_ids: list[int]) -> int:
        ids, opening, longest = np.array(token_ids), _key(token_ids[:GRID]), 0
        for key in self.entries:
            if key.startswith(opening):
                known = np.frombuffer(key, np.intc)[: len(ids)]
                differs = np.append(known != ids[: len(known)], True)
                longest = max(longest, int(differs.argmax()))
        return longest


def _key(token_ids: list[int]) -> bytes:
    return array("i", token_ids).tobytes()
