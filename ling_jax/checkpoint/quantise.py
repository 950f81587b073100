"""Quantises float matrices as they are read, with a scale for every 32 inputs."""

from dataclasses import dataclass
from typing import cast, get_args

import numpy as np

from ling_jax.checkpoint.names import parameters
from ling_jax.checkpoint.packed import PackedTensor
from ling_jax.checkpoint.stored import DTYPES, Index, StoredTensor, Tensors
from ling_jax.checkpoint.weights import stored_tensors
from ling_jax.errors import LingError
from ling_jax.kernels.library import GROUP, quantise
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.parameters import Width

FORMAT = 1  # of a checkpoint that `convert` has quantised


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
    for parameter in parameters(model):
        narrowest = parameter.usage and parameter.usage.narrowest
        if not narrowest or parameter.shape[-1] % GROUP:
            continue
        format = width if narrowest == "int4" else narrowest
        for tensor in stored_tensors(parameter, tensors):
            if isinstance(tensor, PackedTensor):
                continue
            quantised[tensor.name] = _Quantised(
                name=tensor.name,
                path=tensor.path,
                dtype="F32",
                shape=tensor.shape,
                format=format,
                block=(1, GROUP),
                scale_dtype=DTYPES["BF16"],
                source=tensor,
            )
    return quantised


@dataclass(frozen=True)
class _Quantised(PackedTensor):
    """A float tensor that is quantised as it is read."""

    source: StoredTensor

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        return quantise(self.source.read(index), self.format)
