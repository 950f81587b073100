"""Prepares a prompt's images, and puts each at its placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from ling_jax.chat.messages import ImagePart, Message, normalise_messages
from ling_jax.errors import LingError
from ling_jax.images.placed import PlacedImage, digest_of
from ling_jax.images.processor import Grid, ImageProcessor
from ling_jax.images.reading import ImageSource, OpenedImage


class EncodedPrompt(NamedTuple):
    """A prompt as the engine takes it."""

    token_ids: list[int]
    images: tuple[PlacedImage, ...] = ()


class FittedImage(NamedTuple):
    """An image that has been decoded, and resized for the model."""

    size: tuple[int, int]  # its upright width and height before that
    pixels: np.ndarray
    grid: Grid

    @property
    def tokens(self) -> int:
        return self.grid.rows * self.grid.columns


@dataclass(frozen=True)
class ImagePlacer:
    """Fits images with a family's processor, and finds their places among token ids."""

    processor: ImageProcessor
    placeholder_id: int

    def count_tokens(self, images: Sequence[OpenedImage]) -> int:
        """Counts the images' tokens from their headers alone."""
        grids = (self.processor.token_grid(*image.size) for image in images)
        return sum(grid.rows * grid.columns for grid in grids)

    def fit(self, image: OpenedImage) -> FittedImage:
        decoded = image.decode()
        pixels = np.asarray(self.processor.fit(decoded))
        return FittedImage(decoded.size, pixels, self.processor.token_grid(*decoded.size))

    def repeat_placeholders(self, ids: list[int], images: Sequence[FittedImage]) -> list[int]:
        """Takes ids with one placeholder for each image, and gives it one for each token."""
        is_placeholder = np.equal(ids, self.placeholder_id)
        if is_placeholder.sum() != len(images):
            raise LingError(
                f"The prompt has {len(images)} images, but its text has {is_placeholder.sum()} "
                f"placeholders (token {self.placeholder_id}). Raw text must have one for each "
                "image, and a chat template must write every message's content once."
            )
        repeats = np.ones(len(ids), int)
        repeats[is_placeholder] = [image.tokens for image in images]
        return np.repeat(ids, repeats).tolist()

    def place(self, ids: list[int], images: Sequence[FittedImage]) -> EncodedPrompt:
        """Gives each image, in turn, the next run of placeholders."""
        found = np.flatnonzero(np.equal(ids, self.placeholder_id))
        lengths = [image.tokens for image in images]
        runs = np.split(found, np.cumsum(lengths)[:-1])
        if len(found) != sum(lengths) or any(run[-1] - run[0] >= len(run) for run in runs):
            raise LingError(
                f"The images need unbroken runs of {', '.join(map(str, lengths))} placeholders "
                f"(token {self.placeholder_id}), and the ids have {len(found)} in all. Repeat the "
                "placeholder that often for each image."
            )
        placed = (
            PlacedImage(
                int(run[0]),
                image.tokens,
                image.pixels,
                digest_of(image.pixels),
                self.processor.rotary_offsets(image.grid),
            )
            for run, image in zip(runs, images, strict=True)
        )
        return EncodedPrompt(ids, tuple(placed))


def listed_sources(images: Sequence[ImageSource]) -> list[ImageSource]:
    """Checks the `images` that a program gives. Only here may a string be a path."""
    if not isinstance(images, list | tuple):
        raise LingError(f"images must be a list, even of one image, not {images!r:.40}.")
    return [Path(x) if isinstance(x, str) and not _is_url(x) else x for x in images]


def image_parts(messages: Sequence[Message]) -> list[ImagePart]:
    """Returns the parts of some messages that are images."""
    contents = (message["content"] for message in normalise_messages(messages))
    return [part for content in contents for part in content if not isinstance(part, str)]


def source_of(part: ImagePart) -> ImageSource:
    """Returns what an `image_url` or `image` part holds. Opening it checks what that is."""
    source = part.get(str(part["type"]))
    if isinstance(source, Mapping):
        source = source.get("url")
    if source is None or isinstance(source, int | float | list | dict):
        raise LingError(
            "An image part has no URL. Give parts such as "
            '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}.'
        )
    return cast(ImageSource, source)


def _is_url(text: str) -> bool:
    return text.lower().startswith(("data:", "http://", "https://"))
