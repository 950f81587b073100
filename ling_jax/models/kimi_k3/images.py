"""How Kimi K3 resizes and pads an image."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ling_jax.images.processor import ImageProcessor, flatten
from ling_jax.models.keys import ConfigKeys
from ling_jax.models.kimi_k3.config import K3Config

_HALVES = (0.5, 0.5, 0.5)
_PLAIN_BACKGROUNDS = {"white": 255, "gray": 128, "black": 0}


@dataclass(frozen=True)
class Chessboard:
    """What shows through transparency: squares of two grey levels, from `first` at the top left."""

    square: int
    first: int
    second: int

    def levels(self, width: int, height: int) -> np.ndarray:
        is_odd_row, is_odd_column = (np.arange(n) // self.square % 2 == 1 for n in (height, width))
        is_second = is_odd_row[:, None] ^ is_odd_column
        return np.where(is_second, np.uint8(self.second), np.uint8(self.first))


@dataclass(frozen=True, kw_only=True)
class K3ImageProcessor(ImageProcessor):
    """Shrinks an image that is past a limit, keeping its shape, and pads it to whole tokens."""

    most_patches_on_a_side: int
    background: Chessboard

    def fitted_size(self, width: int, height: int) -> tuple[int, int]:
        side = self.token_side
        across, down = (-(-length // side) for length in self._shrunk_size(width, height))
        return across * side, down * side

    def fit(self, image: Image.Image) -> Image.Image:
        size = self._shrunk_size(*image.size)
        shrunk = image.resize(size, Image.Resampling.BICUBIC)
        padded = Image.new("RGB", self.fitted_size(*image.size), "black")
        padded.paste(flatten(shrunk, self.background.levels(*size)))
        return padded

    def _shrunk_size(self, width: int, height: int) -> tuple[int, int]:
        patches = max(1, width // self.patch_size) * max(1, height // self.patch_size)
        longest = self.most_patches_on_a_side * self.patch_size
        scale = min(1, math.sqrt(self.most_patches / patches), longest / width, longest / height)
        return max(1, int(width * scale)), max(1, int(height * scale))


def read_processor(config: K3Config, keys: ConfigKeys) -> K3ImageProcessor:
    """The defaults are the published values."""
    tower = config.tower
    keys = keys.section("media_proc_cfg")
    keys.require({"patch_size": tower.patch_size}, "as in config.json")
    if keys.numbers("merge_kernel_size", 2, (tower.merge_size,) * 2) != (tower.merge_size,) * 2:
        keys.refuse("merge_kernel_size", f"{tower.merge_size}, as in config.json")
    keys.require(
        {"fixed_output_tokens": None, "transparent_bg_fill_stage": "after_resize"},
        "the only value that is implemented",
    )
    return K3ImageProcessor(
        patch_size=tower.patch_size,
        merge_size=tower.merge_size,
        mean=keys.numbers("image_mean", 3, _HALVES),
        deviation=keys.numbers("image_std", 3, _HALVES, above=0),
        most_patches=keys.integer("in_patch_limit", 65536),
        most_patches_on_a_side=keys.integer("patch_limit_on_one_side", 512),
        background=_background(keys.section("transparent_bg_config")),
    )


def _background(keys: ConfigKeys) -> Chessboard:
    keys = keys.with_defaults(pattern="chessboard", chessboard_square_on_top_left=True)
    pattern = keys.choice("pattern", "chessboard", *_PLAIN_BACKGROUNDS)
    if pattern in _PLAIN_BACKGROUNDS:
        return Chessboard(1, _PLAIN_BACKGROUNDS[pattern], _PLAIN_BACKGROUNDS[pattern])
    square = keys.integer("chessboard_square_size", 8)
    white = keys.integer("chessboard_white_value", 255, least=0, most=255)
    grey = keys.integer("chessboard_gray_value", 180, least=0, most=255)
    if keys.flag("chessboard_square_on_top_left"):
        return Chessboard(square, white, grey)
    return Chessboard(square, grey, white)
