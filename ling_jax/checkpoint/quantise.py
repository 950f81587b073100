"""Quantises float matrices as they are read."""

from dataclasses import dataclass
from typing import cast, get_args

import numpy as np

from ling_jax.checkpoint.formats import INT8, QUANTISATIONS, InputScheme
from ling_jax.checkpoint.names import Parameter, stored_parameters
from ling_jax.checkpoint.packed import PackedTensor
from ling_jax.checkpoint.stored import DTYPES, Index, StoredTensor, Tensors
from ling_jax.checkpoint.w8a8 import W8A8Tensor
from ling_jax.checkpoint.weights import stored_tensors
from ling_jax.errors import LingError
from ling_jax.kernels.dense.operands import SMALLEST_RANGE
from ling_jax.kernels.library import GROUP, quantise
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.parameters import Width


def resolve_width(name: str | None) -> Width | None:
    """Checks the value of the `quantize` option."""
    if name not in (None, *get_args(Width)):
        raise LingError(f"quantize is {name!r:.40}. Choose {' or '.join(get_args(Width))}.")
    return cast(Width | None, name)


def quantise_tensors(model: CausalLM, tensors: Tensors, width: Width) -> dict[str, StoredTensor]:
    """Returns the tensors with the model's float matrices quantised, as far as each allows.

    What is quantised already stays as it is.
    """
    quantised = dict(tensors)
    for parameter in stored_parameters(model):
        if not (format := format_for(parameter, width)):
            continue
        for tensor in stored_tensors(parameter, tensors):
            if not isinstance(tensor, PackedTensor):
                quantised[tensor.name] = _quantised(tensor, format)
    return quantised


def format_for(parameter: Parameter, width: Width) -> Width | None:
    """Returns the format that `quantize` gives a parameter, or None if it stays as it is."""
    narrowest = parameter.usage.narrowest if parameter.usage else None
    if not narrowest:
        return None
    if width == "w8a8":  # other quantisers leave the head alone too
        return None if "vocab" in parameter.axes else width
    if parameter.shape[-1] % GROUP:
        return None
    return width if narrowest == "int4" else narrowest


def _quantised(tensor: StoredTensor, format: Width) -> PackedTensor:
    described = tensor.name, tensor.path, "F32", tensor.shape
    if format != "w8a8":
        return _ByGroup(*described, QUANTISATIONS[format], (1, GROUP), DTYPES["BF16"], tensor)
    weights = _ByRow(*described, INT8, (1, tensor.shape[-1]), DTYPES["F32"], tensor)
    return W8A8Tensor.of(weights, InputScheme())


@dataclass(frozen=True)
class _ByGroup(PackedTensor):
    """A float tensor that is quantised as it is read, with a scale for every 32 inputs."""

    source: StoredTensor

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        return quantise(self.source.read(index), self.format)


@dataclass(frozen=True)
class _ByRow(PackedTensor):
    """A float tensor that is rounded to int8 as it is read, with a scale for each row."""

    source: StoredTensor

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        values = self.source.read(index).astype(np.float32, copy=False)
        scales = np.maximum(np.abs(values).max(-1, keepdims=True), SMALLEST_RANGE) / 127
        values /= scales
        return np.rint(values, out=values).astype(np.int8).view(np.uint8), scales
