"""The quantisation formats, as the loader reads and writes them and the planner counts them."""

import math
import sys
from dataclasses import dataclass, replace

from ling_jax.checkpoint.stored import DTYPES
from ling_jax.kernels.library import GROUP
from ling_jax.kernels.weight import Format, values_in_element
from ling_jax.models.config import FP8_BLOCK

Block = tuple[int, int]  # the outputs and the inputs that share one scale


@dataclass(frozen=True)
class Quantisation:
    """How a format stores a matrix, as a tensor of data and a tensor of scales.

    Attributes:
        block: The published one. A checkpoint may use another.
        data_suffix, scale_suffix: What each tensor adds to the matrix's name.
        data_dtypes, scale_dtypes: The types that are read. The first of each is the published one.
    """

    format: Format
    block: Block
    data_suffix: str
    data_dtypes: tuple[str, ...]
    scale_suffix: str
    scale_dtypes: tuple[str, ...]

    def published_bytes(self, shape: tuple[int, ...]) -> int:
        """Returns the bytes of a matrix or a stack, with a scale for each block that it touches."""
        blocks = (-(-size // side) for size, side in zip(shape[-2:], self.block, strict=True))
        scales = math.prod((*shape[:-2], *blocks)) * DTYPES[self.scale_dtypes[0]].itemsize
        return math.prod(shape) // values_in_element(self.format) + scales


_FLOATS = ("BF16", "F16", "F32")
_EXPONENTS = ("U8", "F8_E8M0")
FP8 = Quantisation(
    "fp8", FP8_BLOCK, "", ("F8_E4M3",), "_scale_inv", ("F32", "BF16", "F16", *_EXPONENTS)
)
MXFP4 = Quantisation("mxfp4", (1, GROUP), "", ("U8", "I8"), "_scale_inv", _EXPONENTS)
INT8 = Quantisation("int8", (1, GROUP), "", ("I8",), "_scale", _FLOATS)
INT4 = Quantisation("int4", (1, GROUP), "_packed", ("I32",), "_scale", _FLOATS)
QUANTISATIONS = {x.format: x for x in (FP8, MXFP4, INT8, INT4)}
# compressed-tensors' name for FP8's scales, of which there may be one for each row, or one in all.
SCALED_FP8 = replace(FP8, scale_suffix="_scale", scale_dtypes=_FLOATS)
# compressed-tensors gives MXFP4 the names of INT4, so only the types tell them apart.
PACKED_MXFP4 = replace(MXFP4, data_suffix="_packed", scale_suffix="_scale")
# Its tensors look like INT8's, so it is not among those that are recognised by them.
W8A8 = Quantisation("w8a8", (1, sys.maxsize), "", ("I8",), "_scale", ("F32", "BF16", "F16"))


@dataclass(frozen=True)
class InputScheme:
    """How a W8A8 matrix quantises its inputs: by a stored scale or by token, about zero or not."""

    is_static: bool = False
    is_symmetric: bool = True
