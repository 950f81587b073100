"""Runs the vision tower, and gives a step what its sequences' images add to their tokens."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from jax import Array

from ling_jax.engine.limits import Limits
from ling_jax.engine.scheduler import Batches, Work
from ling_jax.images.placed import PlacedImage, rotary_positions
from ling_jax.images.processor import Grid, ImageProcessor
from ling_jax.modules.step import Patches, Step
from sharding import hosts

SMALLEST_IMAGE = 64  # tokens; an image is padded to this times a power of two
KEPT_FEATURE_BYTES = 2**28


class _Part(NamedTuple):
    """The tokens of an image that are in one step."""

    image: PlacedImage
    in_image: slice
    in_step: slice


class ImageRunner:
    """Encodes each image when a step first needs it, and keeps the latest images' features.

    So an image is encoded once for all of its chunks, and never if the prefix cache covers it.

    Args:
        encode: Runs the tower on an image for each replica, and returns their features end to end.
    """

    def __init__(
        self,
        processor: ImageProcessor,
        encode: Callable[[Patches], np.ndarray],
        hidden_size: int,
        limits: Limits,
    ) -> None:
        self._processor = processor
        self._encode = encode
        self._hidden_size = hidden_size
        self._limits = limits
        self._has_axes = processor.rotary_offsets(Grid(1, 1)) is not None
        self._features: dict[bytes, np.ndarray] = {}  # by digest, the least recently used first

    def every_shape(self) -> Iterator[Patches]:
        """Yields padding in each shape that the tower takes for images that fit the context."""
        most_tokens = self._processor.most_patches // self._processor.merge_size**2
        tokens = _padded_length(min(most_tokens, self._limits.max_model_len))
        while tokens >= SMALLEST_IMAGE:
            yield pack_patches(self._processor, [], tokens, self._limits.replicas)
            tokens //= 2

    def with_positions(self, step: Step, batches: Batches) -> Step:
        """Returns the step with its tokens' three-axis positions, if the model has such."""
        if not self._has_axes:
            return step
        positions = np.zeros((len(step.token_ids), 3), np.int32)
        for work, first in _rows(step, batches):
            own = rotary_positions(work.sequence.images, work.start, work.start + work.length)
            positions[first : first + work.length] = own
        return replace(step, axis_positions=cast(Array, positions))

    def with_features(self, step: Step, batches: Batches, shift: int = 0) -> Step:
        """Returns the step with the features of the images among its tokens, or `shift` past them.

        A decode step takes none, unless a prompt is being scored one token at a time.
        """
        parts = list(_parts(step, batches, shift))
        if step.rows.is_decode and not parts:
            return replace(step, image_features=None, is_image=None)
        self._encode_missing([part.image for part in parts])
        features = np.zeros((len(step.token_ids), self._hidden_size), np.float32)
        is_image = np.zeros(len(step.token_ids), bool)
        for image, in_image, in_step in parts:
            features[in_step] = self._features[image.digest][in_image]
            is_image[in_step] = True
        return replace(step, image_features=cast(Array, features), is_image=cast(Array, is_image))

    def _encode_missing(self, images: list[PlacedImage]) -> None:
        """Makes sure that these images' features are kept, and drops others to make room."""
        needed = {image.digest: image for image in images}
        missing = [image for digest, image in needed.items() if digest not in self._features]
        missing.sort(key=lambda image: image.length)
        replicas = self._limits.replicas
        for first in range(0, len(missing), replicas):
            group = missing[first : first + replicas]  # any replica can encode any image
            tokens = _padded_length(group[-1].length)
            patches = pack_patches(self._processor, [x.pixels for x in group], tokens, replicas)
            with hosts.together(*(image.digest for image in group)):
                encoded = self._encode(patches)
            for image, features in zip(group, np.split(encoded, replicas), strict=False):
                self._features[image.digest] = features[: image.length].copy()

        for digest in needed:
            self._features[digest] = self._features.pop(digest)
        kept_bytes = sum(features.nbytes for features in self._features.values())
        while missing and kept_bytes > KEPT_FEATURE_BYTES and len(self._features) > len(needed):
            kept_bytes -= self._features.pop(next(iter(self._features))).nbytes


def pack_patches(
    processor: ImageProcessor, images: list[np.ndarray], tokens: int, replicas: int
) -> Patches:
    """Returns a fitted image, or only padding, for each replica, as the patches of `tokens`."""
    shape = replicas, tokens * processor.merge_size**2
    values = np.zeros((*shape, 3 * processor.patch_size**2), np.float32)
    places = np.zeros((*shape, 2), np.int32)
    grids = np.zeros((replicas, 2), np.int32)
    for replica, pixels in enumerate(images):
        own_values, own_places = processor.patches(pixels)
        values[replica, : len(own_values)] = own_values
        places[replica, : len(own_places)] = own_places
        grids[replica] = own_places[-1] + 1
    return Patches(*(cast(Array, x.reshape(-1, *x.shape[2:])) for x in (values, places, grids)))


def _padded_length(tokens: int) -> int:
    return max(SMALLEST_IMAGE, 1 << (tokens - 1).bit_length())


def _rows(step: Step, batches: Batches) -> Iterator[tuple[Work, int]]:
    """Yields each row's work, and the index of its first token in the step's arrays."""
    starts = np.reshape(step.rows.starts, (len(batches), -1))
    replica_tokens = len(step.token_ids) // len(batches)
    for replica, batch in enumerate(batches):
        for work, start in zip(batch, starts[replica].tolist(), strict=False):
            yield work, replica * replica_tokens + start


def _parts(step: Step, batches: Batches, shift: int) -> Iterator[_Part]:
    for work, first in _rows(step, batches):
        start = work.start + shift
        for image in work.sequence.images:
            if shared := image.overlap(start, start + work.length):
                in_image = slice(shared.start - image.start, shared.stop - image.start)
                in_step = slice(first + shared.start - start, first + shared.stop - start)
                yield _Part(image, in_image, in_step)
