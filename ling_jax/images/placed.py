"""An image at its place in a prompt, and what that changes about the prompt's tokens."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """An image whose features replace the embeddings of `length` tokens, from `start` on.

    Attributes:
        pixels: uint8 [height, width, 3], as the family's processor fitted them.
        digest: The SHA-256 of the pixels and their shape.
        rotary_offsets: What the processor's method of that name gave.
    """

    start: int
    length: int
    pixels: np.ndarray
    digest: bytes
    rotary_offsets: np.ndarray | None = None

    @property
    def end(self) -> int:
        return self.start + self.length

    def overlap(self, start: int, end: int) -> range:
        """Returns the positions from `start` to `end` that are this image's."""
        return range(max(start, self.start), min(end, self.end))


def digest_of(pixels: np.ndarray) -> bytes:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()


def with_digests(token_ids: list[int], images: Sequence[PlacedImage]) -> list[int]:
    """Returns the ids with each image's placeholders replaced by the words of its digest, in turn.

    The words are negative 64-bit integers, so that no text equals an image.
    """
    if not images:
        return token_ids
    keyed = list(token_ids)
    for image in images:
        words = np.frombuffer(image.digest, np.int64) | np.iinfo(np.int64).min
        keyed[image.start : image.end] = np.resize(words, image.length).tolist()
    return keyed


def rotary_positions(images: Sequence[PlacedImage], start: int, end: int) -> np.ndarray:
    """Returns the three-axis positions [tokens, 3] of a sequence's tokens from `start` to `end`.

    A text token has the same position on every axis. After an image, that is less than its index.
    """
    positions = np.repeat(np.arange(start, end)[:, None], 3, axis=1)
    skipped = 0
    for image in images:
        offsets = image.rotary_offsets
        if offsets is None:
            continue
        inside = np.array(image.overlap(start, end), int)
        positions[inside - start] = image.start - skipped + offsets[inside - image.start]
        saved = image.length - 1 - offsets[-1, 0]
        positions[max(image.end - start, 0) :] -= saved
        skipped += saved
    return positions
