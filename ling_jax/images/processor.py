"""Turns an image into the patches that a family's vision tower takes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from einops import rearrange
from PIL import Image


class Grid(NamedTuple):
    """How many patches or tokens an image has, down and across."""

    rows: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class ImageProcessor:
    """A family's preprocessing. A subclass implements `fitted_size` and `fit`.

    Attributes:
        patch_size: The side of a patch, in pixels.
        merge_size: The side, in patches, of the block that becomes one token.
        mean, deviation: What each channel is normalised by, on a scale from 0 to 1.
        most_patches: About how many patches a large image is shrunk to.
    """

    patch_size: int
    merge_size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    most_patches: int

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.merge_size

    def fitted_size(self, width: int, height: int) -> tuple[int, int]:
        """Returns the width and height that `fit` gives. Both are multiples of `token_side`."""
        raise NotImplementedError(f"{type(self).__name__} must implement fitted_size.")

    def fit(self, image: Image.Image) -> Image.Image:
        """Resizes an RGB or RGBA image to its `fitted_size`, in RGB."""
        raise NotImplementedError(f"{type(self).__name__} must implement fit.")

    def rotary_offsets(self, tokens: Grid) -> np.ndarray | None:
        """Returns where an image's tokens lie on RoPE's three axes, or None if they are as text.

        The result is [tokens, 3], and relative to the position that a text token would have had.
        The text after the image goes on from one past the last token's time, which is axis 0.
        """
        return None

    def token_grid(self, width: int, height: int) -> Grid:
        """Returns the tokens that an image of this size becomes."""
        fitted_width, fitted_height = self.fitted_size(width, height)
        return Grid(fitted_height // self.token_side, fitted_width // self.token_side)

    def patches(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cuts a fitted image, uint8 [height, width, 3], into patches.

        Returns their normalised values [patches, 3 * patch_size²], and each one's row and column
        [patches, 2]. The patches of a token are together, and the tokens go row by row.
        """
        side, merge = self.patch_size, self.merge_size
        levels = np.arange(256)[:, None] / 255
        normalised = ((levels - self.mean) / self.deviation).astype(np.float32)
        values = rearrange(
            normalised[pixels, np.arange(3)],
            "(row down y) (column across x) channel -> (row column down across) (channel y x)",
            down=merge,
            across=merge,
            y=side,
            x=side,
        )
        places = rearrange(
            np.indices((pixels.shape[0] // side, pixels.shape[1] // side), np.int32),
            "pair (row down) (column across) -> (row column down across) pair",
            down=merge,
            across=merge,
        )
        return values, places


def flatten(image: Image.Image, background: np.ndarray | int) -> Image.Image:
    """Lays an image over a grey level, or over levels [height, width], if it has transparency."""
    if image.mode == "RGB":
        return image
    pixels = np.asarray(image)
    alpha = pixels[..., 3:].astype(np.float32) / 255
    behind = np.asarray(background, np.uint8)[..., None]
    return Image.fromarray((alpha * pixels[..., :3] + (1 - alpha) * behind).astype(np.uint8))
