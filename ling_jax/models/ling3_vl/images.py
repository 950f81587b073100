"""How Ling's vision models resize an image, and where its tokens lie for RoPE."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ling_jax.images.processor import Grid, ImageProcessor, flatten
from ling_jax.models.keys import ConfigKeys
from ling_jax.models.ling3_vl.config import LingVLConfig

# The makers' code falls back on these. The mean and deviation are CLIP's.
_MEAN = (0.48145466, 0.4578275, 0.40821073)
_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
_MIN_PIXELS = 4096
_MAX_PIXELS = 16_777_216
_WHITE = 255


@dataclass(frozen=True, kw_only=True)
class LingImageProcessor(ImageProcessor):
    """Stretches an image to whole tokens, keeping its area between two bounds."""

    min_pixels: int
    max_pixels: int

    def fitted_size(self, width: int, height: int) -> tuple[int, int]:
        side = self.token_side
        across, down = (round(length / side) for length in (width, height))  # halves go to even
        if across * down * side**2 > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            across, down = (max(1, math.floor(x / shrink / side)) for x in (width, height))
        elif across * down * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            across, down = (math.ceil(x * growth / side) for x in (width, height))
        return across * side, down * side

    def fit(self, image: Image.Image) -> Image.Image:
        size = self.fitted_size(*image.size)
        return flatten(image, _WHITE).resize(size, Image.Resampling.BICUBIC)

    def rotary_offsets(self, tokens: Grid) -> np.ndarray:
        """The whole image takes one step of time, and its rows and columns are centred on that."""
        rows, columns = np.indices(tokens).reshape(2, -1)
        centred = rows - (tokens.rows - 1) // 2, columns - (tokens.columns - 1) // 2
        return np.stack([np.zeros_like(rows), *centred], axis=1)


def read_processor(config: LingVLConfig, keys: ConfigKeys) -> LingImageProcessor:
    tower = config.tower
    keys.require(
        {"patch_size": tower.patch_size, "merge_size": tower.merge_size}, "as in config.json"
    )
    keys.require(
        {
            **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
            "resample": Image.Resampling.BICUBIC.value,
        },
        "the only value that is implemented",
    )
    size = keys.section("size")  # where transformers saves the two bounds
    keys = keys.with_defaults(
        min_pixels=size.get("shortest_edge", size.get("min_pixels", _MIN_PIXELS)),
        max_pixels=size.get("longest_edge", size.get("max_pixels", _MAX_PIXELS)),
    )
    min_pixels = keys.integer("min_pixels")
    max_pixels = keys.integer("max_pixels", least=min_pixels)
    return LingImageProcessor(
        patch_size=tower.patch_size,
        merge_size=tower.merge_size,
        mean=keys.numbers("image_mean", 3, _MEAN),
        deviation=keys.numbers("image_std", 3, _DEVIATION, above=0),
        most_patches=max_pixels // tower.patch_size**2,
        min_pixels=min_pixels,
        max_pixels=max_pixels,
    )
