"""W8A8 matrices: int8 with a scale for each row, whose inputs are quantised to int8 too."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ling_jax.checkpoint.formats import W8A8, InputScheme
from ling_jax.checkpoint.packed import PackedTensor
from ling_jax.checkpoint.stored import DTYPES, Index, StoredTensor
from ling_jax.errors import LingError
from ling_jax.kernels.weight import InputQuantisation

INPUT_SCALE = ".input_scale"
INPUT_ZERO_POINT = ".input_zero_point"


@dataclass(frozen=True)
class W8A8Tensor(PackedTensor):
    """A W8A8 matrix, or a stack of them.

    Attributes:
        weights: Its integers and their scales.
        input_scale, input_zero_point: One for each matrix, if the scheme has static ones.
    """

    weights: PackedTensor
    scheme: InputScheme
    input_scale: np.ndarray | None
    input_zero_point: np.ndarray | None

    @classmethod
    def of(
        cls,
        weights: PackedTensor,
        scheme: InputScheme,
        scale: StoredTensor | None = None,
        zero_point: StoredTensor | None = None,
    ) -> "W8A8Tensor":
        """Joins int8 weights to the quantisation of their inputs, or refuses either."""
        *stack, _, inputs = weights.shape
        if weights.block[1] < inputs:
            raise LingError(
                f"{weights.where} has a scale for each {weights.block[1]} inputs, but W8A8 is only "
                "supported with one for each output channel. Quantise it again in that way."
            )
        return cls(
            name=weights.name,
            path=weights.path,
            dtype=weights.dtype,
            shape=weights.shape,
            storage=W8A8,
            block=(1, inputs),
            scale_dtype=DTYPES["F32"],
            weights=weights,
            scheme=scheme,
            input_scale=_read_scales(scale, stack) if scale else None,
            input_zero_point=_read_zero_points(zero_point, stack) if zero_point else None,
        )

    @property
    def packing(self) -> Hashable:
        return super().packing, self.scheme

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        data, scales = self.weights.read_blocks(index)
        return data, scales.astype(np.float32)

    def fill_inputs(self, target: InputQuantisation, index: Index, data: np.ndarray) -> None:
        """Fills the arrays for one rank's slice, whose bytes are `data`."""
        pairs = (target.scale, self.input_scale), (target.zero_point, self.input_zero_point)
        for array, values in pairs:
            if values is not None:
                array[...] = values[index[:-2]][..., None]
        if target.row_sums is not None:
            data.view(np.int8).sum(-1, np.int32, out=target.row_sums, keepdims=True)

    def published_suffixes(self) -> list[str]:
        return [*super().published_suffixes(), *self._static_parts()]

    def published_parts(self) -> dict[str, np.ndarray]:
        return super().published_parts() | self._static_parts()

    def _static_parts(self) -> dict[str, np.ndarray]:
        parts = {INPUT_SCALE: self.input_scale, INPUT_ZERO_POINT: self.input_zero_point}
        return {suffix: values for suffix, values in parts.items() if values is not None}


def _read_scales(tensor: StoredTensor, stack: list[int]) -> np.ndarray:
    scales = _one_for_each(tensor, stack)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise LingError(f"{tensor.where} is not a positive number. Calibrate the model again.")
    return scales


def _read_zero_points(tensor: StoredTensor, stack: list[int]) -> np.ndarray:
    points = _one_for_each(tensor, stack)
    if (points != np.rint(points).clip(-128, 127)).any():
        raise LingError(f"{tensor.where} is not a whole number in int8. Calibrate the model again.")
    return points.astype(np.int8)


def _one_for_each(tensor: StoredTensor, stack: list[int]) -> np.ndarray:
    """Returns a value for each matrix, as float32 [*stack, 1]."""
    if math.prod(tensor.shape) != math.prod(stack):
        raise LingError(
            f"{tensor.where} has shape {list(tensor.shape)}, but static W8A8 is only supported "
            "with one value for all of a matrix's inputs. Quantise it again per tensor."
        )
    return tensor.read_flat().astype(np.float32).reshape(*stack, 1)
