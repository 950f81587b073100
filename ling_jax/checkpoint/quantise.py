"""Quantises float matrices as they are read: to the nearest, with a scale for every 32 inputs."""

from dataclasses import dataclass
from typing import Literal, cast, get_args

import numpy as np

from ling_jax.checkpoint.packed import PackedTensor
from ling_jax.checkpoint.stored import DTYPES, FLOATS, Index, StoredTensor, Tensors
from ling_jax.errors import LingError
from ling_jax.kernels.library import GROUP, quantise

Width = Literal["int8", "int4"]
FORMAT = 1  # of a checkpoint that `convert` has quantised
# Those that are only looked up or sliced, KDA's tiny projection for beta, and the router.
_LEFT_ALONE = ("word_embeddings", "kv_b_proj", "b_proj", "gate")


def resolve_width(name: str | None) -> Width | None:
    if name not in (None, *get_args(Width)):
        raise LingError(f"quantize is {name!r:.40}. Choose {' or '.join(get_args(Width))}.")
    return cast(Width | None, name)


def quantise_tensors(tensors: Tensors, width: Width) -> dict[str, StoredTensor]:
    """What is quantised already stays as it is."""

    def wrap(x: StoredTensor) -> StoredTensor:
        module = x.name.removesuffix(".weight").rpartition(".")[2]
        is_matrix = len(x.shape) >= 2 and x.shape[-1] % GROUP == 0 and x.dtype in FLOATS
        is_left = module in _LEFT_ALONE or ".indexer." in x.name  # which is small, and decides much
        if not is_matrix or is_left or isinstance(x, PackedTensor):
            return x
        x.check_bytes()
        return _Quantised(x.name, x.path, "F32", x.shape, width, (1, GROUP), DTYPES["BF16"], x)

    return {name: wrap(tensor) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class _Quantised(PackedTensor):
    source: StoredTensor

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        return quantise(self.source.read(index), self.format)
