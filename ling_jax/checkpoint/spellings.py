"""Accepts the other ways in which transformers stores the same weights."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from ling_jax.checkpoint.stored import FLOATS, Index, StoredTensor, Tensors

logger = logging.getLogger(__name__)
_DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store it, though the config implies it
_FUSED = "gate_up_proj"
_COMPARED_ROWS = 4096  # at a time


@dataclass(frozen=True)
class _Half(StoredTensor):
    """The gate or the up half of a stack [experts, gate and up, in]."""

    source: StoredTensor
    first_row: int

    def check_bytes(self) -> None:
        self.source.check_bytes()

    def read_into(self, target: np.ndarray, index: Index) -> None:
        experts, rows, columns = index
        start, stop, _ = rows.indices(self.shape[1])
        shifted = slice(self.first_row + start, self.first_row + stop)
        self.source.read_into(target, (experts, shifted, columns))


def in_one_spelling(tensors: Tensors) -> dict[str, StoredTensor]:
    """Returns the tensors with fused experts split, and without those that a config implies."""
    found: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        if name.endswith(_FUSED) and len(tensor.shape) == 3 and tensor.dtype in FLOATS:
            experts, rows, columns = tensor.shape
            shape = experts, rows // 2, columns
            for projection, first_row in (("gate_proj", 0), ("up_proj", rows // 2)):
                half = name.removesuffix(_FUSED) + projection
                found[half] = _Half(half, tensor.path, tensor.dtype, shape, tensor, first_row)
        elif not name.endswith(_DERIVED):
            found[name] = tensor
    return found


def tie_head(tensors: Tensors, embedding: str, head: str) -> dict[str, StoredTensor]:
    """Returns the tensors of a checkpoint whose config ties these two, with only the embedding.

    If both are stored and they differ, both are kept. transformers unties them then, and
    fine-tuned models are often saved so.
    """
    found = dict(tensors)
    if head not in found:
        return found
    if embedding not in found:
        found[embedding] = replace(found.pop(head), name=embedding)
    elif _are_equal(found[embedding], found[head]):
        del found[head]
    else:
        logger.warning("%s differs from the embedding, so the two are not tied.", found[head].where)
    return found


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    for tensor in (first, second):
        tensor.check(first.shape)
    rows, columns = first.shape
    for start in range(0, rows, _COMPARED_ROWS):
        index = slice(start, min(start + _COMPARED_ROWS, rows)), slice(0, columns)
        if not np.array_equal(first.read(index), second.read(index)):
            return False
    return True
