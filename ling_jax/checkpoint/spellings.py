"""Accepts the other ways in which transformers stores the same weights."""

import logging
from dataclasses import replace

import numpy as np

from ling_jax.checkpoint.names import FusedRows
from ling_jax.checkpoint.packed import PackedTensor
from ling_jax.checkpoint.stored import FLOATS, StoredTensor, Tensors
from ling_jax.checkpoint.views import take_rows, take_values

logger = logging.getLogger(__name__)
_DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store it, though the config implies it
_FUSED = "gate_up_proj"
_COMPARED_ROWS = 4096  # at a time


def in_one_spelling(tensors: Tensors) -> dict[str, StoredTensor]:
    """Returns the tensors with fused experts split, and without those that a config implies."""
    found: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        if name.endswith(_FUSED) and len(tensor.shape) == 3 and tensor.dtype in FLOATS:
            rows = tensor.shape[1]
            # Halves that share a block of scales could not be converted in the config's blocks.
            shares_a_block = isinstance(tensor, PackedTensor) and rows // 2 % tensor.block[0]
            take = take_values if shares_a_block else take_rows
            for projection, first in (("gate_proj", 0), ("up_proj", rows // 2)):
                half = name.removesuffix(_FUSED) + projection
                own = FusedRows(name, first, count=rows // 2, stride=rows, groups=1)
                found[half] = replace(take(tensor, own, axis=1), name=half)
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
