"""Inputs to test with: random ones, and ones that tiled code tends to get wrong."""

import zlib
from collections.abc import Mapping

import numpy as np

from ascend_xla_backend.operators.specification import Input

_QUIET = 1 / 64  # of the range


def draw(case: str, inputs: Mapping[str, Input]) -> list[np.ndarray]:
    """Draws a case's inputs, the same every time. Each is within its range and of its own type."""
    return [
        _draw(case, each, np.random.default_rng(zlib.crc32(f"{case} {number}".encode())))
        for number, each in enumerate(inputs.values())
    ]


def _draw(case: str, each: Input, random: np.random.Generator) -> np.ndarray:
    low, high = each.range
    dtype = each.type.dtype
    share = random.random(each.shape)
    if case == "extremes":  # the ends of the range, and in the first row just the top
        share = np.array(share < 0.5, float)
        if share.ndim > 1:
            share[(0,) * (share.ndim - 1)][1:] = 1
    elif case == "ties":  # four values, so that every maximum is shared
        share = np.floor(share * 4) / 3
    elif case == "tails":  # quiet but for outliers, and for the end of each axis, in its last block
        is_loud = np.array(random.random(each.shape) < 0.001)
        for axis in np.flatnonzero(np.greater(each.shape, 1)):
            is_loud.swapaxes(0, axis)[-1] = True
        rest = (np.clip(0, low, high) - low) / (high - low or 1)
        share = np.where(is_loud, share, rest + (share - rest) * _QUIET)
    values = low + share * (high - low)
    if dtype.kind in "iub":
        values = np.minimum(np.floor(low + share * (high - low + 1)), high)
    return np.asarray(values).astype(dtype)
